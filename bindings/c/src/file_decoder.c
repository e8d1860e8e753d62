/* The kernels decode a run: consecutive parts that share a model. This file selects each run's
 * model, and resamples the runs to one output rate. */
#include "internal.h"

enum {
    MIN_OUTPUT_RATE = 4000,
    MAX_OUTPUT_RATE = 192000,
    MAX_CHUNK_SAMPLES = 2048,
    /* A run's continuation is the 10 ms that are synthesized past its end, for the crossfade. */
    CONTINUATIONS_PER_SECOND = 100,
    MAX_CONTINUATION_SAMPLES = MAX_OUTPUT_RATE / CONTINUATIONS_PER_SECOND,
    /* A resampled chunk or continuation, with the samples that the resampler withheld. */
    BUFFER_SAMPLES = MAX_CHUNK_SAMPLES + 3 * MAX_CONTINUATION_SAMPLES,
};

/* Positions are indices of output samples in the whole file. */
typedef struct {
    const VqsModel *model;
    int64_t start_position, end_position;
    int64_t end_offset;
    double end_seconds;
} Run;

struct VqsFileDecoder {
    const VqsModel *models[VQS_MAX_MODELS];
    int model_count;
    const uint8_t *data;
    int64_t size;
    int sample_rate;
    int64_t sample_count, position;

    Run run;
    /* The state is expanded from the image of `state_model`, at `state_memory`. */
    FileDecoderState *state;
    const VqsModel *state_model;
    uint8_t *state_memory;

    ResamplerState *resampler;
    int is_run_drained;
    int buffer_start, buffer_end, continuation_count;
    float chunk[MAX(MAX_CHUNK_SAMPLES, MAX_CONTINUATION_SAMPLES)];
    float buffer[BUFFER_SAMPLES];
    float continuation[MAX_CONTINUATION_SAMPLES];
};

/* Reads the header of the part at `offset`, and finds its model. Returns the next part's offset. */
static int64_t inspect_part(const VqsFileDecoder *decoder, int64_t offset, PartHeader *part,
                            const VqsModel **model) {
    int64_t end_offset = BASELINE_KERNELS->inspect_part(decoder->data, decoder->size, offset, part);
    RETURN_IF_ERROR(end_offset);
    for (int index = 0; index < decoder->model_count; index++) {
        *model = decoder->models[index];
        const uint8_t *identity = (*model)->info.identity;
        if ((identity[0] << 8 | identity[1]) == part->identity_prefix) return end_offset;
    }
    return VQS_ERROR_WRONG_MODEL;
}

static int64_t count_part_samples(const PartHeader *part, const VqsModel *model) {
    return MAX(part->sample_count - part->preroll_blocks * model->info.block_samples, 0);
}

/* Returns the highest sample rate of the parts that are not empty, or else of all parts. */
static int find_max_sample_rate(const VqsFileDecoder *decoder) {
    int max_rate = 0, max_empty_rate = 0;
    for (int64_t offset = 0; offset < decoder->size;) {
        PartHeader part = {0};
        const VqsModel *model;
        RETURN_IF_ERROR(offset = inspect_part(decoder, offset, &part, &model));
        int *rate = count_part_samples(&part, model) ? &max_rate : &max_empty_rate;
        *rate = MAX(*rate, model->info.sample_rate);
    }
    return max_rate ? max_rate : max_empty_rate;
}

/* Replaces `decoder->run` by the run that follows it. A zeroed Run precedes the first. */
static int open_next_run(VqsFileDecoder *decoder) {
    Run *run = &decoder->run;
    PartHeader part = {0};
    const VqsModel *model;
    RETURN_IF_ERROR(inspect_part(decoder, run->end_offset, &part, &model));
    if (model != decoder->state_model) {
        decoder->state = expand_state(model, IMAGE_KIND_FILE_DECODER, decoder->state_memory, 0);
        if (!decoder->state) return VQS_ERROR_INVALID_MODEL;
        decoder->state_model = model;
    }
    int64_t count = model->kernels->open_file(model->decoder_tables, decoder->state, decoder->data,
                                              decoder->size, run->end_offset, run->end_seconds);
    RETURN_IF_ERROR(count);
    int model_rate = model->info.sample_rate;
    run->model = model;
    run->start_position = run->end_position;
    run->end_position += (count * decoder->sample_rate + model_rate / 2) / model_rate;
    run->end_offset = decoder->state->end_offset;
    run->end_seconds += (double)count / model_rate;
    return VQS_OK;
}

/* Decodes and resamples the next chunk of the run. The last chunk includes the continuation. */
static int fill_buffer(VqsFileDecoder *decoder) {
    const VqsModel *model = decoder->run.model;
    const Kernels *kernels = model->kernels;
    int model_rate = model->info.sample_rate;
    int64_t capacity =
        (int64_t)MAX_CHUNK_SAMPLES * model_rate / MAX(decoder->sample_rate, model_rate);
    int64_t count = kernels->read_file(model->decoder_tables, decoder->state, decoder->data,
                                       decoder->size, decoder->chunk, capacity);
    RETURN_IF_ERROR(count);
    decoder->is_run_drained = count == 0;
    if (decoder->is_run_drained) {
        count = kernels->read_file_continuation(model->decoder_tables, decoder->state,
                                                decoder->chunk, MAX_CONTINUATION_SAMPLES);
        RETURN_IF_ERROR(count);
    }
    count = kernels->resample_chunk(decoder->resampler, decoder->chunk, count,
                                    decoder->is_run_drained, decoder->buffer, BUFFER_SAMPLES);
    if (count < 0) return VQS_ERROR_BUFFER_TOO_SMALL;
    decoder->buffer_start = 0;
    decoder->buffer_end = (int)count;
    return VQS_OK;
}

/* Returns the number of the run's samples that were stored, or discarded if `samples` is NULL. */
static int read_run(VqsFileDecoder *decoder, float *samples, int capacity) {
    int count = 0;
    while (count < capacity) {
        int available_count = MIN(decoder->buffer_end - decoder->buffer_start, capacity - count);
        if (available_count == 0) {
            if (decoder->is_run_drained) break;
            RETURN_IF_ERROR(fill_buffer(decoder));
        } else if (samples) {
            memcpy(samples + count, decoder->buffer + decoder->buffer_start,
                   (size_t)available_count * sizeof *samples);
        }
        decoder->buffer_start += available_count;
        count += available_count;
    }
    return count;
}

static int64_t compute_gcd(int64_t a, int64_t b) {
    return b ? compute_gcd(b, a % b) : a;
}

/* Prepares to read the open run from the output sample `position`. */
static int seek_in_run(VqsFileDecoder *decoder, int64_t position) {
    const VqsModel *model = decoder->run.model;
    int model_rate = model->info.sample_rate, output_rate = decoder->sample_rate;
    /* The resampler restarts one filter radius early, where an input and an output coincide. */
    int64_t target = position - decoder->run.start_position;
    int64_t radius = model_rate == output_rate ? 0 : output_rate * RESAMPLER_DELAY_MS / 1000 + 1;
    int64_t period = output_rate / compute_gcd(model_rate, output_rate);
    int64_t start = MAX(target - radius, 0) / period * period;
    RETURN_IF_ERROR(model->kernels->seek_file(model->decoder_tables, decoder->state, decoder->data,
                                              decoder->size, start * model_rate / output_rate));
    RETURN_IF_ERROR(model->kernels->configure_resampler(decoder->resampler, model_rate, output_rate,
                                                        RESAMPLER_DELAY_MS));
    decoder->buffer_start = decoder->buffer_end = decoder->is_run_drained = 0;
    decoder->position = position;
    RETURN_IF_ERROR(read_run(decoder, NULL, (int)(target - start)));
    return VQS_OK;
}

int vqs_file_decoder_seek(VqsFileDecoder *decoder, int64_t position) {
    if (position < 0 || position > decoder->sample_count) return VQS_ERROR_INVALID_ARGUMENT;
    Run *run = &decoder->run;
    if (position < run->start_position) *run = (Run){0};
    while (position >= run->end_position && run->end_offset < decoder->size) {
        RETURN_IF_ERROR(open_next_run(decoder));
    }
    decoder->continuation_count = 0;
    return seek_in_run(decoder, position);
}

/* Saves the continuation of the run that has ended, and opens the next one that is not empty. */
static int advance_run(VqsFileDecoder *decoder) {
    int count =
        read_run(decoder, decoder->continuation, decoder->sample_rate / CONTINUATIONS_PER_SECOND);
    RETURN_IF_ERROR(count);
    RETURN_IF_ERROR(vqs_file_decoder_seek(decoder, decoder->position));
    decoder->continuation_count = count;
    return VQS_OK;
}

int vqs_file_decoder_read(VqsFileDecoder *decoder, float *samples, int capacity) {
    if (!is_valid_array(samples, capacity)) return VQS_ERROR_INVALID_ARGUMENT;
    const Run *run = &decoder->run;
    int total_count = 0;
    while (total_count < capacity && decoder->position < decoder->sample_count) {
        if (decoder->position == run->end_position) RETURN_IF_ERROR(advance_run(decoder));
        float *output = samples + total_count;
        int count =
            read_run(decoder, output,
                     (int)MIN(capacity - total_count, run->end_position - decoder->position));
        RETURN_IF_ERROR(count);
        /* The run ends early only if the caller has changed the file's bytes. */
        if (count == 0) return VQS_ERROR_DAMAGED;
        run->model->kernels->apply_crossfade(output, count, decoder->position - run->start_position,
                                             decoder->continuation, decoder->continuation_count);
        decoder->position += count;
        total_count += count;
    }
    return total_count;
}

int vqs_file_decoder_get_size(VqsModel *const *models, int model_count) {
    if (!models || model_count < 1 || model_count > VQS_MAX_MODELS) {
        return VQS_ERROR_INVALID_ARGUMENT;
    }
    size_t header_size = sizeof(VqsFileDecoder) + (size_t)count_block_bytes(RESAMPLER_IMAGE);
    int max_size = 0;
    for (int index = 0; index < model_count; index++) {
        int size = count_object_bytes(models[index], IMAGE_KIND_FILE_DECODER, header_size);
        RETURN_IF_ERROR(size);
        max_size = MAX(max_size, size);
    }
    return max_size;
}

int vqs_file_decoder_init(VqsFileDecoder *decoder, VqsModel *const *models, int model_count,
                          const uint8_t *data, size_t size, int sample_rate) {
    int is_valid_rate = sample_rate >= MIN_OUTPUT_RATE && sample_rate <= MAX_OUTPUT_RATE;
    if (!decoder || (sample_rate && !is_valid_rate)) return VQS_ERROR_INVALID_ARGUMENT;
    RETURN_IF_ERROR(vqs_file_decoder_get_size(models, model_count));
    RETURN_IF_ERROR(vqs_file_list_codebooks(data, size, NULL, 0));
    *decoder = (VqsFileDecoder){.model_count = model_count, .data = data, .size = (int64_t)size};
    memcpy(decoder->models, models, (size_t)model_count * sizeof *models);
    decoder->state_memory = (uint8_t *)(decoder + 1);
    decoder->resampler = expand_block(RESAMPLER_IMAGE, &decoder->state_memory);
    decoder->sample_rate = sample_rate ? sample_rate : find_max_sample_rate(decoder);
    RETURN_IF_ERROR(decoder->sample_rate);
    while (decoder->run.end_offset < decoder->size) RETURN_IF_ERROR(open_next_run(decoder));
    decoder->sample_count = decoder->run.end_position;
    return vqs_file_decoder_seek(decoder, 0);
}

VqsFileDecoder *vqs_file_decoder_create(VqsModel *const *models, int model_count,
                                        const uint8_t *data, size_t size, int sample_rate,
                                        int *error) {
    int status;
    VqsFileDecoder *decoder =
        allocate_object(vqs_file_decoder_get_size(models, model_count), &status);
    if (decoder)
        status = vqs_file_decoder_init(decoder, models, model_count, data, size, sample_rate);
    return finish_creation(decoder, status, error);
}

void vqs_file_decoder_destroy(VqsFileDecoder *decoder) {
    free(decoder);
}

int64_t vqs_file_decoder_get_position(const VqsFileDecoder *decoder) {
    return decoder->position;
}

int64_t vqs_file_decoder_get_sample_count(const VqsFileDecoder *decoder) {
    return decoder->sample_count;
}

int vqs_file_decoder_get_sample_rate(const VqsFileDecoder *decoder) {
    return decoder->sample_rate;
}

int vqs_file_list_codebooks(const uint8_t *data, size_t size, uint16_t *identity_prefixes,
                            int capacity) {
    if (!is_valid_array(data, (int64_t)size) || !is_valid_array(identity_prefixes, capacity)) {
        return VQS_ERROR_INVALID_ARGUMENT;
    }
    PartHeader part = {0};
    int64_t part_count = BASELINE_KERNELS->inspect_file(data, (int64_t)size, &part);
    for (int64_t index = 0, offset = 0; index < MIN(part_count, capacity); index++) {
        offset = BASELINE_KERNELS->inspect_part(data, (int64_t)size, offset, &part);
        RETURN_IF_ERROR(offset);
        identity_prefixes[index] = (uint16_t)part.identity_prefix;
    }
    return (int)part_count;
}

int vqs_file_find_codebook(const uint8_t *data, size_t size, uint16_t identity_prefix,
                           const uint8_t **codebook) {
    if (!codebook) return VQS_ERROR_INVALID_ARGUMENT;
    RETURN_IF_ERROR(vqs_file_list_codebooks(data, size, NULL, 0));
    PartHeader part = {0};
    for (int64_t offset = 0; offset < (int64_t)size;) {
        offset = BASELINE_KERNELS->inspect_part(data, (int64_t)size, offset, &part);
        RETURN_IF_ERROR(offset);
        if (part.identity_prefix == identity_prefix && part.codebook_bytes) {
            *codebook = data + part.codebook_offset;
            return part.codebook_bytes <= INT32_MAX ? (int)part.codebook_bytes : VQS_ERROR_DAMAGED;
        }
    }
    return 0;
}

/* Converts an entry of `tags`, in a part that lasts from `start` for `duration` seconds. */
static VqsMetadataEntry convert_entry(const MetadataEntry *entry, const uint8_t *tags, double start,
                                      double duration) {
    VqsMetadataEntry result = {
        .value = (const char *)tags + entry->value_offset,
        .value_size = (int)entry->value_bytes,
    };
    if (entry->kind == ENTRY_KIND_TAG) {
        result.key = (const char *)tags + entry->key_offset;
        result.key_size = (int)entry->key_bytes;
    } else {
        result.start = start + MIN(entry->start_ms / 1000.0, duration);
        result.end = start + MIN(entry->end_ms / 1000.0, duration);
    }
    return result;
}

int vqs_file_decoder_get_metadata(const VqsFileDecoder *decoder, VqsMetadataEntry *entries,
                                  int capacity) {
    if (!is_valid_array(entries, capacity)) return VQS_ERROR_INVALID_ARGUMENT;
    int count = 0;
    double start = 0;
    for (int64_t part_offset = 0; part_offset < decoder->size;) {
        PartHeader part = {0};
        const VqsModel *model;
        RETURN_IF_ERROR(part_offset = inspect_part(decoder, part_offset, &part, &model));
        const uint8_t *tags = decoder->data + part.tags_offset;
        double duration = (double)count_part_samples(&part, model) / model->info.sample_rate;
        for (int64_t offset = 0; offset < part.tag_bytes;) {
            MetadataEntry entry = {0};
            offset = BASELINE_KERNELS->parse_metadata_entry(tags, part.tag_bytes, offset, &entry);
            if (entry.kind != ENTRY_KIND_TAG && entry.kind != ENTRY_KIND_CHAPTER) continue;
            if (count < capacity) entries[count] = convert_entry(&entry, tags, start, duration);
            count++;
        }
        start += duration;
    }
    return count;
}
