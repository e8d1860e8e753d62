#include "internal.h"

struct VqsResampler {
    const Kernels *kernels;
    ResamplerState *state;
};

int vqs_resampler_get_size(void) {
    return (int)(sizeof(VqsResampler) + count_block_bytes(RESAMPLER_IMAGE));
}

int vqs_resampler_init(VqsResampler *resampler, int input_rate, int output_rate) {
    if (!resampler) return VQS_ERROR_INVALID_ARGUMENT;
    uint8_t *cursor = (uint8_t *)(resampler + 1);
    resampler->kernels = select_kernels();
    resampler->state = expand_block(RESAMPLER_IMAGE, &cursor);
    int64_t status = resampler->kernels->configure_resampler(resampler->state, input_rate,
                                                             output_rate, RESAMPLER_DELAY_MS);
    return status < 0 ? VQS_ERROR_INVALID_ARGUMENT : VQS_OK;
}

VqsResampler *vqs_resampler_create(int input_rate, int output_rate, int *error) {
    int status;
    VqsResampler *resampler = allocate_object(vqs_resampler_get_size(), &status);
    if (resampler) status = vqs_resampler_init(resampler, input_rate, output_rate);
    return finish_creation(resampler, status, error);
}

void vqs_resampler_destroy(VqsResampler *resampler) {
    free(resampler);
}

int vqs_resampler_count_output(const VqsResampler *resampler, int input_count, int is_last) {
    if (input_count < 0) return VQS_ERROR_INVALID_ARGUMENT;
    int64_t count =
        resampler->kernels->count_resampled_samples(resampler->state, input_count, is_last != 0);
    return count <= INT32_MAX ? (int)count : VQS_ERROR_TOO_LONG;
}

int vqs_resampler_process(VqsResampler *resampler, const float *input, int input_count, int is_last,
                          float *output, int capacity) {
    if (!is_valid_array(input, input_count) || !is_valid_array(output, capacity)) {
        return VQS_ERROR_INVALID_ARGUMENT;
    }
    int64_t count = resampler->kernels->resample_chunk(resampler->state, input, input_count,
                                                       is_last != 0, output, capacity);
    return count < 0 ? VQS_ERROR_BUFFER_TOO_SMALL : (int)count;
}
