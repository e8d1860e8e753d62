#include "internal.h"

/* The capabilities that need each image. The tables are expanded, and the states stay packed.
 * The encoder's tables refer to the decoder's, and are expanded directly after them. */
static const struct {
    int capabilities, is_tables;
} IMAGE_USES[IMAGE_KIND_COUNT] = {
    [IMAGE_KIND_DECODER_TABLES] = {VQS_DECODING | VQS_ENCODING, 1},
    [IMAGE_KIND_ENCODER_TABLES] = {VQS_ENCODING, 1},
    [IMAGE_KIND_FILE_DECODER] = {VQS_DECODING, 0},
    [IMAGE_KIND_PACKET_DECODER] = {VQS_DECODING, 0},
    [IMAGE_KIND_FRAME_DECODER] = {VQS_DECODING, 0},
    [IMAGE_KIND_ENCODER_STATE] = {VQS_ENCODING, 0},
    [IMAGE_KIND_FRAME_ENCODER] = {VQS_ENCODING, 0},
};

static Image find_image(const uint8_t *data, size_t size, int kind) {
    return (Image){data + BASELINE_KERNELS->get_image_offset(data, (int64_t)size, kind),
                   BASELINE_KERNELS->get_image_length(data, (int64_t)size, kind)};
}

static int check_model(const uint8_t *data, size_t size, int capabilities, ModelHeader *header) {
    if (!is_valid_array(data, (int64_t)size) || !capabilities ||
        capabilities & ~(VQS_DECODING | VQS_ENCODING)) {
        return VQS_ERROR_INVALID_ARGUMENT;
    }
    return (int)BASELINE_KERNELS->check_model(data, (int64_t)size, header);
}

int vqs_model_get_size(const uint8_t *data, size_t size, int capabilities) {
    ModelHeader header = {0};
    RETURN_IF_ERROR(check_model(data, size, capabilities, &header));
    int64_t model_size = sizeof(VqsModel);
    for (int kind = 0; kind < IMAGE_KIND_COUNT; kind++) {
        if (!(capabilities & IMAGE_USES[kind].capabilities)) continue;
        Image image = find_image(data, size, kind);
        model_size += IMAGE_USES[kind].is_tables ? count_block_bytes(image) : image.size;
    }
    return model_size <= INT32_MAX ? (int)model_size : VQS_ERROR_INVALID_MODEL;
}

/* Applies `delta` to the expanded and unprepared `tables`, which end at `tables_end`. */
static int apply_delta(VqsModel *model, Image directory, Image delta, const uint8_t *tables,
                       const uint8_t *tables_end) {
    DeltaRecord record = {0};
    TableChange change = {0};
    RangeCoder coder = {0};
    int32_t scratch[DIFFERENCE_SCRATCH_VALUES] = {0};
    return (int)model->kernels->apply_delta(directory.data, directory.size, delta.data, delta.size,
                                            &record, &change, &coder, scratch,
                                            DIFFERENCE_SCRATCH_VALUES, tables, tables_end - tables,
                                            model->info.identity, sizeof model->info.identity);
}

/* `delta` is NULL for the codebook that `data` was exported from. */
static int init_model(VqsModel *model, const uint8_t *data, size_t size, const Image *delta,
                      int capabilities) {
    ModelHeader header = {0};
    if (!model) return VQS_ERROR_INVALID_ARGUMENT;
    RETURN_IF_ERROR(check_model(data, size, capabilities, &header));
    *model = (VqsModel){.kernels = select_kernels()};
    memcpy(model->info.identity, data + header.identity_offset, sizeof model->info.identity);
    model->info.sample_rate = (int)header.sample_rate;
    model->info.block_samples = (int)header.block_samples;

    uint8_t *cursor = (uint8_t *)(model + 1), *tables_end = NULL;
    void *tables[IMAGE_KIND_COUNT] = {0};
    for (int kind = 0; kind < IMAGE_KIND_COUNT; kind++) {
        if (!(capabilities & IMAGE_USES[kind].capabilities)) continue;
        Image image = find_image(data, size, kind);
        if (IMAGE_USES[kind].is_tables) {
            if (!(tables[kind] = expand_block(image, &cursor))) return VQS_ERROR_INVALID_MODEL;
            tables_end = cursor;
        } else {
            model->images[kind] =
                (Image){memcpy(cursor, image.data, (size_t)image.size), image.size};
            cursor += image.size;
        }
    }
    if (delta) {
        Image directory = find_image(data, size, IMAGE_KIND_TABLE_DIRECTORY);
        RETURN_IF_ERROR(
            apply_delta(model, directory, *delta, tables[IMAGE_KIND_DECODER_TABLES], tables_end));
    }
    model->decoder_tables = capabilities & VQS_DECODING ? tables[IMAGE_KIND_DECODER_TABLES] : NULL;
    model->encoder_tables = tables[IMAGE_KIND_ENCODER_TABLES];
    if (model->decoder_tables) model->kernels->prepare_decoder_tables(model->decoder_tables);
    if (model->encoder_tables) model->kernels->prepare_encoder_tables(model->encoder_tables);
    return VQS_OK;
}

int vqs_model_init(VqsModel *model, const uint8_t *data, size_t size, int capabilities) {
    return init_model(model, data, size, NULL, capabilities);
}

int vqs_model_init_derived(VqsModel *model, const uint8_t *data, size_t size, const uint8_t *delta,
                           size_t delta_size, int capabilities) {
    if (!is_valid_array(delta, (int64_t)delta_size)) return VQS_ERROR_INVALID_ARGUMENT;
    return init_model(model, data, size, &(Image){delta, (int64_t)delta_size}, capabilities);
}

VqsModel *vqs_model_create(const uint8_t *data, size_t size, int capabilities, int *error) {
    int status;
    VqsModel *model = allocate_object(vqs_model_get_size(data, size, capabilities), &status);
    if (model) status = vqs_model_init(model, data, size, capabilities);
    return finish_creation(model, status, error);
}

VqsModel *vqs_model_create_derived(const uint8_t *data, size_t size, const uint8_t *delta,
                                   size_t delta_size, int capabilities, int *error) {
    int status;
    VqsModel *model = allocate_object(vqs_model_get_size(data, size, capabilities), &status);
    if (model) status = vqs_model_init_derived(model, data, size, delta, delta_size, capabilities);
    return finish_creation(model, status, error);
}

int vqs_delta_get_base(const uint8_t *delta, size_t size) {
    if (!is_valid_array(delta, (int64_t)size)) return VQS_ERROR_INVALID_ARGUMENT;
    return (int)BASELINE_KERNELS->read_base_prefix(delta, (int64_t)size);
}

void vqs_model_destroy(VqsModel *model) {
    free(model);
}

const VqsModelInfo *vqs_model_get_info(const VqsModel *model) {
    return &model->info;
}

const char *vqs_get_bundled_model_name(uint16_t identity_prefix) {
    for (int index = 0; index < BUNDLED_MODEL_COUNT; index++) {
        if (BUNDLED_MODELS[index].identity_prefix == identity_prefix) {
            return BUNDLED_MODELS[index].name;
        }
    }
    return NULL;
}
