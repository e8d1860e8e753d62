#include "internal.h"

struct VqsFrameDecoder {
    const VqsModel *model;
    FrameDecoderState *state;
};

FrameOptions resolve_frame_options(const VqsModel *model, const VqsFrameOptions *options) {
    static const VqsFrameOptions DEFAULT_OPTIONS;
    if (!options) options = &DEFAULT_OPTIONS;
    return (FrameOptions){
        .sample_rate = options->sample_rate ? options->sample_rate : model->info.sample_rate,
        .bitrate = options->bitrate ? options->bitrate : VQS_DEFAULT_BITRATE,
        .frame_ms = options->frame_ms ? options->frame_ms : VQS_DEFAULT_FRAME_MS,
        .variable_size = options->variable_size != 0,
        .bit_error_rate = options->bit_error_rate,
    };
}

int vqs_frame_decoder_get_size(const VqsModel *model) {
    return count_object_bytes(model, IMAGE_KIND_FRAME_DECODER, sizeof(VqsFrameDecoder));
}

int vqs_frame_decoder_init(VqsFrameDecoder *decoder, const VqsModel *model, int bitrate,
                           int frame_ms) {
    if (!decoder) return VQS_ERROR_INVALID_ARGUMENT;
    RETURN_IF_ERROR(vqs_frame_decoder_get_size(model));
    decoder->model = model;
    decoder->state = expand_state(model, IMAGE_KIND_FRAME_DECODER, decoder, sizeof *decoder);
    if (!decoder->state) return VQS_ERROR_INVALID_MODEL;
    VqsFrameOptions options = {.bitrate = bitrate, .frame_ms = frame_ms};
    return vqs_frame_decoder_configure(decoder, &options);
}

VqsFrameDecoder *vqs_frame_decoder_create(const VqsModel *model, int bitrate, int frame_ms,
                                          int *error) {
    int status;
    VqsFrameDecoder *decoder = allocate_object(vqs_frame_decoder_get_size(model), &status);
    if (decoder) status = vqs_frame_decoder_init(decoder, model, bitrate, frame_ms);
    return finish_creation(decoder, status, error);
}

void vqs_frame_decoder_destroy(VqsFrameDecoder *decoder) {
    free(decoder);
}

int vqs_frame_decoder_configure(VqsFrameDecoder *decoder, const VqsFrameOptions *options) {
    const VqsModel *model = decoder->model;
    FrameOptions resolved = resolve_frame_options(model, options);
    return (int)model->kernels->configure_frame_decoder(model->decoder_tables, decoder->state,
                                                        &resolved);
}

int vqs_frame_decoder_get_frame_bytes(const VqsFrameDecoder *decoder) {
    return (int)decoder->state->frame_bytes;
}

int vqs_frame_decoder_get_frame_samples(const VqsFrameDecoder *decoder) {
    return (int)decoder->state->frame_samples;
}

int vqs_frame_decoder_get_delay_samples(const VqsFrameDecoder *decoder) {
    return (int)decoder->state->delay_samples;
}

int vqs_frame_decoder_get_max_samples(const VqsFrameDecoder *decoder) {
    return (int)decoder->state->max_output_samples;
}

int vqs_frame_decoder_decode_frame(VqsFrameDecoder *decoder, const uint8_t *frame, int size,
                                   float *samples, int capacity) {
    const VqsModel *model = decoder->model;
    if (size < 0 || !is_valid_array(samples, capacity)) return VQS_ERROR_INVALID_ARGUMENT;
    return (int)model->kernels->decode_frame(model->decoder_tables, decoder->state, frame,
                                             frame ? size : 0, samples, capacity);
}

int vqs_frame_decoder_decode(VqsFrameDecoder *decoder, const uint8_t *frame, int size,
                             float *samples, int capacity) {
    const VqsModel *model = decoder->model;
    if (size < 0 || !is_valid_array(samples, capacity)) return VQS_ERROR_INVALID_ARGUMENT;
    return (int)model->kernels->push_frame(model->decoder_tables, decoder->state, frame,
                                           frame ? size : 0, samples, capacity);
}

int vqs_frame_decoder_flush(VqsFrameDecoder *decoder, float *samples, int capacity) {
    const VqsModel *model = decoder->model;
    if (!is_valid_array(samples, capacity)) return VQS_ERROR_INVALID_ARGUMENT;
    return (int)model->kernels->flush_frame_decoder(model->decoder_tables, decoder->state, samples,
                                                    capacity);
}
