/* Encodes a WAV file as a .vqs file, in bounded memory. */
#include <stdlib.h>

#include "files.h"
#include "vqspeech.h"
#include "wav.h"

const char PROGRAM_NAME[] = "vqs_encode";

static const char USAGE[] =
    "usage: vqs_encode MODEL [CODEBOOK.vqb] INPUT.wav OUTPUT.vqs BITRATE\n"
    "MODEL is a .vqm file, such as wideband-2.vqm. BITRATE is from %d to %d bit/s.\n"
    "For a derived CODEBOOK, MODEL is that of its base.\n"
    "INPUT and OUTPUT may be - for standard input and output.\n";

typedef struct {
    VqsEncoder *encoder;
    const char *input_path;
    uint8_t *record;
    int record_capacity;
} Stream;

static int parse_bitrate(const char *text) {
    char *end;
    long bitrate = strtol(text, &end, 10);
    if (*end || bitrate < VQS_MIN_BITRATE || bitrate > VQS_MAX_BITRATE) {
        exit_with_error("BITRATE", "expected an integer from %d to %d bit/s, not \"%s\"",
                        VQS_MIN_BITRATE, VQS_MAX_BITRATE, text);
    }
    return (int)bitrate;
}

static void write_records(const Stream *stream) {
    int size;
    while ((size = vqs_encoder_read(stream->encoder, stream->record, stream->record_capacity)) >
           0) {
        write_output(stream->record, (size_t)size);
    }
    check_status(size, stream->input_path);
}

static void encode_samples(const Stream *stream, const float *samples, int count) {
    for (int index = 0; index < count;) {
        int consumed_count = vqs_encoder_write(stream->encoder, samples + index, count - index);
        index += check_status(consumed_count, stream->input_path);
        write_records(stream);
    }
}

static void encode_wav(const Stream *stream, WavReader *reader, VqsResampler *resampler) {
    float input[WAV_CHUNK_FRAMES], *resampled = NULL;
    for (int is_last = 0; !is_last;) {
        int input_count = read_wav_samples(reader, input);
        is_last = input_count == 0;
        int count = vqs_resampler_count_output(resampler, input_count, is_last);
        resampled = resize_memory(resampled, (size_t)count * sizeof *resampled);
        count = vqs_resampler_process(resampler, input, input_count, is_last, resampled, count);
        encode_samples(stream, resampled, check_status(count, stream->input_path));
    }
    free(resampled);
    check_status(vqs_encoder_flush(stream->encoder), stream->input_path);
    write_records(stream);
}

int main(int argc, char **argv) {
    const char *delta_path = argc == 6 && is_codebook_path(argv[2]) ? argv[2] : NULL;
    if (argc != 5 && !delta_path) {
        fprintf(stderr, USAGE, VQS_MIN_BITRATE, VQS_MAX_BITRATE);
        return 2;
    }
    const char *model_path = argv[1], *input_path = argv[argc - 3], *output_path = argv[argc - 2];
    VqsEncoderOptions options = {.bitrate = parse_bitrate(argv[argc - 1])};
    VqsModel *model = load_model(model_path, delta_path, VQS_ENCODING);
    WavReader reader;
    open_wav(&reader, input_path);

    int status;
    int model_rate = vqs_model_get_info(model)->sample_rate;
    VqsResampler *resampler = vqs_resampler_create(reader.sample_rate, model_rate, &status);
    if (!resampler) {
        exit_with_error(input_path, "cannot resample from %d Hz: %s", reader.sample_rate,
                        vqs_strerror(status));
    }
    Stream stream = {.input_path = input_path};
    stream.encoder = vqs_encoder_create(model, &options, &status);
    stream.record_capacity = stream.encoder ? vqs_encoder_start_file(stream.encoder, 0) : status;
    if (stream.record_capacity < 0) {
        exit_with_error(model_path, "cannot encode at %d bit/s: %s", options.bitrate,
                        vqs_strerror(stream.record_capacity));
    }
    stream.record = resize_memory(NULL, (size_t)stream.record_capacity);

    open_output(output_path, argv + 1, argc - 3);
    encode_wav(&stream, &reader, resampler);
    commit_output();

    free(stream.record);
    vqs_encoder_destroy(stream.encoder);
    vqs_resampler_destroy(resampler);
    close_wav(&reader);
    vqs_model_destroy(model);
    return EXIT_SUCCESS;
}
