#include "internal.h"

struct VqsFrameEncoder {
    const VqsModel *model;
    FrameEncoderState *state;
};

int vqs_frame_encoder_get_size(const VqsModel *model) {
    return count_object_bytes(model, IMAGE_KIND_FRAME_ENCODER, sizeof(VqsFrameEncoder));
}

int vqs_frame_encoder_init(VqsFrameEncoder *encoder, const VqsModel *model,
                           const VqsFrameOptions *options) {
    if (!encoder) return VQS_ERROR_INVALID_ARGUMENT;
    RETURN_IF_ERROR(vqs_frame_encoder_get_size(model));
    encoder->model = model;
    encoder->state = expand_state(model, IMAGE_KIND_FRAME_ENCODER, encoder, sizeof *encoder);
    if (!encoder->state) return VQS_ERROR_INVALID_MODEL;
    FrameOptions resolved = resolve_frame_options(model, options);
    return (int)model->kernels->configure_frame_encoder(
        model->encoder_tables, encoder->state, &resolved, !options || !options->keep_noise);
}

VqsFrameEncoder *vqs_frame_encoder_create(const VqsModel *model, const VqsFrameOptions *options,
                                          int *error) {
    int status;
    VqsFrameEncoder *encoder = allocate_object(vqs_frame_encoder_get_size(model), &status);
    if (encoder) status = vqs_frame_encoder_init(encoder, model, options);
    return finish_creation(encoder, status, error);
}

void vqs_frame_encoder_destroy(VqsFrameEncoder *encoder) {
    free(encoder);
}

int vqs_frame_encoder_get_frame_bytes(const VqsFrameEncoder *encoder) {
    return (int)encoder->state->frame_bytes;
}

int vqs_frame_encoder_get_frame_samples(const VqsFrameEncoder *encoder) {
    return (int)encoder->state->frame_samples;
}

int vqs_frame_encoder_get_delay_samples(const VqsFrameEncoder *encoder) {
    return (int)encoder->state->delay_samples;
}

int vqs_frame_encoder_set_bitrate(VqsFrameEncoder *encoder, int bitrate) {
    return (int)encoder->model->kernels->set_frame_bitrate(encoder->state, bitrate);
}

int vqs_frame_encoder_encode_frame(VqsFrameEncoder *encoder, const float *samples, int count,
                                   uint8_t *frame, int capacity) {
    const VqsModel *model = encoder->model;
    if (!is_valid_array(samples, count) || !is_valid_array(frame, capacity)) {
        return VQS_ERROR_INVALID_ARGUMENT;
    }
    return (int)model->kernels->encode_frame(model->encoder_tables, encoder->state, samples, count,
                                             frame, capacity);
}

int vqs_frame_encoder_write(VqsFrameEncoder *encoder, const float *samples, int count) {
    const VqsModel *model = encoder->model;
    if (!is_valid_array(samples, count)) return VQS_ERROR_INVALID_ARGUMENT;
    return (int)model->kernels->write_frame_input(model->encoder_tables, encoder->state, samples,
                                                  count);
}

int vqs_frame_encoder_flush(VqsFrameEncoder *encoder) {
    const VqsModel *model = encoder->model;
    return (int)model->kernels->end_frame_input(model->encoder_tables, encoder->state);
}

int vqs_frame_encoder_read(VqsFrameEncoder *encoder, uint8_t *frame, int capacity) {
    const VqsModel *model = encoder->model;
    if (!is_valid_array(frame, capacity)) return VQS_ERROR_INVALID_ARGUMENT;
    return (int)model->kernels->read_frame_output(model->encoder_tables, encoder->state, frame,
                                                  capacity);
}
