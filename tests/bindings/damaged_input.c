/* Codes half a second of speech in every form, and then decodes damaged copies of each form. It
 * runs under valgrind, so every buffer is a heap block of its exact size.
 *
 * Usage: damaged_input MODEL SPEECH.vqs RANDOM_PAYLOADS.vqs */
#include <stdlib.h>
#include <string.h>

#include "files.h"

#define CHECK(condition) ((condition) ? (void)0 : exit_with_error(#condition, "line %d", __LINE__))

const char PROGRAM_NAME[] = "damaged_input";

enum { SAMPLE_COUNT = 8000, TRIAL_COUNT = 60, MAX_PACKETS = 16, PACKET_BYTES = 48 };

static size_t draw_index(size_t count) {
    return (size_t)rand() % count;
}

/* Returns a copy of `data` that is truncated or has one byte changed, and updates `*size`. */
static uint8_t *create_damaged_copy(const uint8_t *data, size_t *size) {
    int is_truncated = rand() % 2;
    if (is_truncated) *size = draw_index(*size);
    uint8_t *copy = memcpy(resize_memory(NULL, *size), data, *size);
    /* Headers are the likeliest to be parsed before a checksum is verified. */
    size_t range = *size > 64 && rand() % 2 ? 64 : *size;
    if (!is_truncated) copy[draw_index(range)] ^= (uint8_t)(1 + draw_index(255));
    return copy;
}

static void check_damaged_models(const uint8_t *data, size_t size) {
    for (int trial = 0; trial < 4; trial++) {
        size_t damaged_size = size;
        uint8_t *damaged = create_damaged_copy(data, &damaged_size);
        int status;
        CHECK(!vqs_model_create(damaged, damaged_size, VQS_DECODING | VQS_ENCODING, &status));
        CHECK(status == VQS_ERROR_INVALID_MODEL);
        free(damaged);
    }
}

/* Decodes the first and the last SAMPLE_COUNT samples of the file `path`, and then damages it. */
static void check_file(VqsModel *model, const char *path, float *samples) {
    size_t size;
    uint8_t *data = read_file(path, &size);
    VqsFileDecoder *decoder = resize_memory(NULL, (size_t)vqs_file_decoder_get_size(&model, 1));
    CHECK(vqs_file_decoder_init(decoder, &model, 1, data, size, 0) == VQS_OK);
    VqsMetadataEntry entries[2];
    CHECK(vqs_file_decoder_get_metadata(decoder, entries, 2) >= 0);
    int64_t end = vqs_file_decoder_get_sample_count(decoder);
    CHECK(vqs_file_decoder_seek(decoder, end + 1) == VQS_ERROR_INVALID_ARGUMENT);
    CHECK(vqs_file_decoder_seek(decoder, end - 100) == VQS_OK);
    CHECK(vqs_file_decoder_read(decoder, samples, SAMPLE_COUNT) == 100);
    CHECK(vqs_file_decoder_seek(decoder, 0) == VQS_OK);
    CHECK(vqs_file_decoder_read(decoder, samples, SAMPLE_COUNT) == SAMPLE_COUNT);
    for (int trial = 0; trial < TRIAL_COUNT; trial++) {
        size_t damaged_size = size;
        uint8_t *damaged = create_damaged_copy(data, &damaged_size);
        CHECK(vqs_file_decoder_init(decoder, &model, 1, damaged, damaged_size, 0) < 0);
        free(damaged);
    }
    free(decoder);
    free(data);
}

static void check_file_encoding(VqsEncoder *encoder, const float *samples) {
    size_t capacity = (size_t)vqs_encoder_get_file_capacity(encoder, SAMPLE_COUNT, 150);
    uint8_t *output = resize_memory(NULL, capacity);
    CHECK(vqs_encoder_encode_file(encoder, samples, SAMPLE_COUNT, 150, output, 9) < 0);
    int64_t size = vqs_encoder_encode_file(encoder, samples, SAMPLE_COUNT, 150, output, capacity);
    CHECK(size > 0 && size <= 150);
    free(output);
}

static void check_packets(const VqsModel *model, VqsEncoder *encoder, const float *samples) {
    const VqsPacketOptions options = {.packet_bytes = PACKET_BYTES, .loss = 0.3};
    uint8_t *rows = resize_memory(NULL, MAX_PACKETS * PACKET_BYTES);
    int sizes[MAX_PACKETS];
    int count = vqs_encoder_encode_message(encoder, samples, SAMPLE_COUNT, &options, rows, sizes,
                                           MAX_PACKETS);
    CHECK(count > 1);
    VqsPacketDecoder *decoder = vqs_packet_decoder_create(model, NULL);
    for (int trial = 0; trial < TRIAL_COUNT; trial++) {
        size_t size = (size_t)sizes[trial % count];
        uint8_t *damaged = create_damaged_copy(rows + trial % count * PACKET_BYTES, &size);
        CHECK(vqs_packet_decoder_push(decoder, damaged, (int)size) == VQS_ERROR_INVALID_PACKET);
        free(damaged);
    }
    const uint8_t *packets[MAX_PACKETS];
    for (int index = 0; index < count; index++) packets[index] = rows + index * PACKET_BYTES;
    rows[5] ^= 1;
    size_t size = (size_t)vqs_packet_decoder_get_workspace_size(sizes, count);
    void *workspace = resize_memory(NULL, size);
    float *output = resize_memory(NULL, SAMPLE_COUNT * sizeof *output);
    CHECK(vqs_packet_decoder_load_message(decoder, packets, sizes, count, VQS_ANY_TAG, workspace,
                                          size) == SAMPLE_COUNT);
    CHECK(vqs_packet_decoder_read(decoder, output, SAMPLE_COUNT) == SAMPLE_COUNT);
    free(output);
    free(workspace);
    vqs_packet_decoder_destroy(decoder);
    free(rows);
}

/* Frames have no checksum, so damaged ones must decode. */
static void check_frames(const VqsModel *model, VqsEncoder *encoder, const float *samples) {
    VqsFrameDecoder *decoder = vqs_frame_decoder_create(model, 0, 0, NULL);
    int size = vqs_encoder_start_frames(encoder, 0);
    CHECK(decoder && size == vqs_frame_decoder_get_frame_bytes(decoder));
    int capacity = vqs_frame_decoder_get_max_samples(decoder);
    uint8_t *frame = resize_memory(NULL, (size_t)size);
    float *output = resize_memory(NULL, (size_t)capacity * sizeof *output);
    for (int index = 0; index < SAMPLE_COUNT;) {
        index += check_status(vqs_encoder_write(encoder, samples + index, SAMPLE_COUNT - index),
                              "write");
        while (check_status(vqs_encoder_read(encoder, frame, size), "read")) {
            frame[draw_index((size_t)size)] = (uint8_t)rand();
            CHECK(vqs_frame_decoder_decode(decoder, frame, size - 1, output, capacity) < 0);
            CHECK(vqs_frame_decoder_decode(decoder, rand() % 4 ? frame : NULL, size, output,
                                           capacity) >= 0);
        }
    }
    CHECK(vqs_frame_decoder_flush(decoder, output, capacity) > 0);
    free(output);
    free(frame);
    vqs_frame_decoder_destroy(decoder);
}

int main(int argc, char **argv) {
    CHECK(argc == 4);
    size_t size;
    uint8_t *data = read_file(argv[1], &size);
    check_damaged_models(data, size);
    VqsModel *model = vqs_model_create(data, size, VQS_DECODING | VQS_ENCODING, NULL);
    free(data);
    VqsEncoder *encoder = vqs_encoder_create(model, NULL, NULL);
    CHECK(model && encoder);
    float *samples = resize_memory(NULL, SAMPLE_COUNT * sizeof *samples);
    check_file(model, argv[3], samples);
    check_file(model, argv[2], samples);
    check_file_encoding(encoder, samples);
    check_packets(model, encoder, samples);
    check_frames(model, encoder, samples);
    free(samples);
    vqs_encoder_destroy(encoder);
    vqs_model_destroy(model);
    return 0;
}
