#include "internal.h"

struct VqsEncoder {
    const Kernels *kernels;
    EncoderTables *tables;
    EncoderState *state;
};

static const VqsEncoderOptions DEFAULT_ENCODER_OPTIONS;
static const VqsPacketOptions DEFAULT_PACKET_OPTIONS;

int vqs_encoder_get_size(const VqsModel *model) {
    return count_object_bytes(model, IMAGE_KIND_ENCODER_STATE, sizeof(VqsEncoder));
}

int vqs_encoder_init(VqsEncoder *encoder, const VqsModel *model, const VqsEncoderOptions *options) {
    if (!encoder) return VQS_ERROR_INVALID_ARGUMENT;
    RETURN_IF_ERROR(vqs_encoder_get_size(model));
    encoder->kernels = model->kernels;
    encoder->tables = model->encoder_tables;
    encoder->state = expand_state(model, IMAGE_KIND_ENCODER_STATE, encoder, sizeof *encoder);
    return encoder->state ? vqs_encoder_configure(encoder, options) : VQS_ERROR_INVALID_MODEL;
}

VqsEncoder *vqs_encoder_create(const VqsModel *model, const VqsEncoderOptions *options,
                               int *error) {
    int status;
    VqsEncoder *encoder = allocate_object(vqs_encoder_get_size(model), &status);
    if (encoder) status = vqs_encoder_init(encoder, model, options);
    return finish_creation(encoder, status, error);
}

void vqs_encoder_destroy(VqsEncoder *encoder) {
    free(encoder);
}

int vqs_encoder_configure(VqsEncoder *encoder, const VqsEncoderOptions *options) {
    if (!options) options = &DEFAULT_ENCODER_OPTIONS;
    if (options->keep_noise && options->remove_noise) return VQS_ERROR_INVALID_ARGUMENT;
    int denoising = DENOISING_AUTOMATIC;
    if (options->keep_noise) denoising = DENOISING_OFF;
    if (options->remove_noise) denoising = DENOISING_ON;
    RETURN_IF_ERROR(encoder->kernels->configure_encoder(
        encoder->tables, encoder->state, options->bitrate, options->quality, denoising));
    return VQS_OK;
}

int64_t vqs_encoder_get_file_capacity(VqsEncoder *encoder, size_t sample_count, size_t max_bytes) {
    return encoder->kernels->compute_file_capacity(encoder->tables, encoder->state,
                                                   (int64_t)sample_count, (int64_t)max_bytes);
}

int64_t vqs_encoder_encode_file(VqsEncoder *encoder, const float *samples, size_t sample_count,
                                size_t max_bytes, uint8_t *output, size_t capacity) {
    if (!is_valid_array(samples, (int64_t)sample_count) ||
        !is_valid_array(output, (int64_t)capacity)) {
        return VQS_ERROR_INVALID_ARGUMENT;
    }
    return encoder->kernels->encode_file(encoder->tables, encoder->state, samples,
                                         (int64_t)sample_count, (int64_t)max_bytes, output,
                                         (int64_t)capacity);
}

int vqs_encoder_count_packets(VqsEncoder *encoder, size_t sample_count,
                              const VqsPacketOptions *options) {
    if (!options) options = &DEFAULT_PACKET_OPTIONS;
    return (int)encoder->kernels->plan_message(
        encoder->tables, encoder->state, (int64_t)sample_count, options->packet_bytes,
        options->packet_ms, options->max_packets, options->loss, options->tag,
        options->is_tag_unique != 0);
}

int vqs_encoder_encode_message(VqsEncoder *encoder, const float *samples, size_t sample_count,
                               const VqsPacketOptions *options, uint8_t *packets, int *sizes,
                               int capacity) {
    if (!is_valid_array(samples, (int64_t)sample_count) || !is_valid_array(packets, capacity) ||
        !is_valid_array(sizes, capacity)) {
        return VQS_ERROR_INVALID_ARGUMENT;
    }
    RETURN_IF_ERROR(vqs_encoder_count_packets(encoder, sample_count, options));
    int row_bytes =
        options && options->packet_bytes ? options->packet_bytes : VQS_DEFAULT_PACKET_BYTES;
    return (int)encoder->kernels->encode_message(encoder->tables, encoder->state, samples,
                                                 (int64_t)sample_count, packets, capacity,
                                                 row_bytes, sizes, capacity);
}

int vqs_encoder_start_file(VqsEncoder *encoder, int segment_ms) {
    return (int)encoder->kernels->start_file_stream(encoder->tables, encoder->state, segment_ms);
}

int vqs_encoder_start_packets(VqsEncoder *encoder, const VqsPacketOptions *options) {
    if (!options) options = &DEFAULT_PACKET_OPTIONS;
    if (options->max_packets) return VQS_ERROR_INVALID_ARGUMENT;
    return (int)encoder->kernels->start_packet_stream(
        encoder->tables, encoder->state, options->packet_bytes, options->packet_ms, options->loss,
        options->tag, options->is_tag_unique != 0);
}

int vqs_encoder_start_frames(VqsEncoder *encoder, int frame_ms) {
    return (int)encoder->kernels->start_frame_stream(encoder->tables, encoder->state, frame_ms);
}

int vqs_encoder_write(VqsEncoder *encoder, const float *samples, int count) {
    if (!is_valid_array(samples, count)) return VQS_ERROR_INVALID_ARGUMENT;
    return (int)encoder->kernels->write_encoder_input(encoder->tables, encoder->state, samples,
                                                      count);
}

int vqs_encoder_flush(VqsEncoder *encoder) {
    return (int)encoder->kernels->end_encoder_input(encoder->tables, encoder->state);
}

int vqs_encoder_read(VqsEncoder *encoder, uint8_t *output, int capacity) {
    if (!is_valid_array(output, capacity)) return VQS_ERROR_INVALID_ARGUMENT;
    return (int)encoder->kernels->read_encoder_output(encoder->tables, encoder->state, output,
                                                      capacity);
}
