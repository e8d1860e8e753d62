#include "internal.h"

/* The int32 arrays of a workspace, each with one element for each packet: the sizes, the order of
 * decoding, and the scratch space of reassemble_message. Two matrices of packets follow them. */
enum { INDEX_ARRAY_COUNT = 2 + SCRATCH_VALUES_PER_PACKET };

/* The packets of a loaded message that have not been pushed yet. */
typedef struct {
    const uint8_t *rows;
    const int32_t *sizes;
    const int32_t *order;
    int row_bytes;
    int remaining_count;
} PacketQueue;

struct VqsPacketDecoder {
    const VqsModel *model;
    PacketDecoderState *state;
    int has_loaded_message;
    PacketQueue queue;
};

int vqs_packet_parse(const VqsModelInfo *model_info, const uint8_t *packet, int size,
                     VqsPacketInfo *info) {
    PacketHeader header = {0};
    if (!model_info || model_info->block_samples <= 0 || !is_valid_array(packet, size) || !info) {
        return VQS_ERROR_INVALID_ARGUMENT;
    }
    if (!BASELINE_KERNELS->parse_packet(model_info->identity, sizeof model_info->identity,
                                        model_info->block_samples, packet, size, &header)) {
        return VQS_ERROR_INVALID_PACKET;
    }
    *info = (VqsPacketInfo){
        .tag = (int)header.tag,
        .message_id = (int)header.message_id,
        .sequence = (int)header.sequence,
        .is_parity = header.is_parity,
        .is_last = header.is_last,
    };
    return VQS_OK;
}

int vqs_packet_decoder_get_size(const VqsModel *model) {
    return count_object_bytes(model, IMAGE_KIND_PACKET_DECODER, sizeof(VqsPacketDecoder));
}

int vqs_packet_decoder_init(VqsPacketDecoder *decoder, const VqsModel *model) {
    if (!decoder) return VQS_ERROR_INVALID_ARGUMENT;
    RETURN_IF_ERROR(vqs_packet_decoder_get_size(model));
    decoder->model = model;
    decoder->state = expand_state(model, IMAGE_KIND_PACKET_DECODER, decoder, sizeof *decoder);
    return decoder->state ? vqs_packet_decoder_reset(decoder) : VQS_ERROR_INVALID_MODEL;
}

VqsPacketDecoder *vqs_packet_decoder_create(const VqsModel *model, int *error) {
    int status;
    VqsPacketDecoder *decoder = allocate_object(vqs_packet_decoder_get_size(model), &status);
    if (decoder) status = vqs_packet_decoder_init(decoder, model);
    return finish_creation(decoder, status, error);
}

void vqs_packet_decoder_destroy(VqsPacketDecoder *decoder) {
    free(decoder);
}

int vqs_packet_decoder_reset(VqsPacketDecoder *decoder) {
    const VqsModel *model = decoder->model;
    decoder->has_loaded_message = 0;
    return (int)model->kernels->reset_packet_decoder(model->decoder_tables, decoder->state);
}

int vqs_packet_decoder_push(VqsPacketDecoder *decoder, const uint8_t *packet, int size) {
    const VqsModel *model = decoder->model;
    if (!is_valid_array(packet, size)) return VQS_ERROR_INVALID_ARGUMENT;
    if (decoder->has_loaded_message) return VQS_ERROR_INVALID_STATE;
    return (int)model->kernels->push_packet(model->decoder_tables, decoder->state, packet, size);
}

int vqs_packet_decoder_flush(VqsPacketDecoder *decoder) {
    const VqsModel *model = decoder->model;
    if (decoder->has_loaded_message) return VQS_ERROR_INVALID_STATE;
    return (int)model->kernels->flush_packet_decoder(model->decoder_tables, decoder->state);
}

int vqs_packet_decoder_has_ended(const VqsPacketDecoder *decoder) {
    return decoder->state->has_ended;
}

/* Pushes the next packet of the loaded message, or flushes the decoder after the last one. */
static int64_t advance_queue(VqsPacketDecoder *decoder) {
    const VqsModel *model = decoder->model;
    PacketQueue *queue = &decoder->queue;
    if (queue->remaining_count-- == 0) {
        decoder->has_loaded_message = 0;
        return model->kernels->flush_packet_decoder(model->decoder_tables, decoder->state);
    }
    int32_t row = *queue->order++;
    return model->kernels->push_packet(model->decoder_tables, decoder->state,
                                       queue->rows + row * queue->row_bytes, queue->sizes[row]);
}

int vqs_packet_decoder_read(VqsPacketDecoder *decoder, float *samples, int capacity) {
    const VqsModel *model = decoder->model;
    if (!is_valid_array(samples, capacity)) return VQS_ERROR_INVALID_ARGUMENT;
    for (int count = 0;;) {
        int64_t added_count = model->kernels->read_packet_samples(
            model->decoder_tables, decoder->state, samples + count, capacity - count);
        RETURN_IF_ERROR(added_count);
        count += (int)added_count;
        if (count == capacity || !decoder->has_loaded_message) return count;
        RETURN_IF_ERROR(advance_queue(decoder));
    }
}

static int find_max_size(const int *sizes, int count) {
    int max_size = 0;
    for (int index = 0; index < count; index++) {
        if (sizes[index] < 0) return VQS_ERROR_INVALID_ARGUMENT;
        max_size = MAX(max_size, sizes[index]);
    }
    return max_size;
}

int vqs_packet_decoder_get_workspace_size(const int *sizes, int count) {
    if (!is_valid_array(sizes, count)) return VQS_ERROR_INVALID_ARGUMENT;
    int row_bytes = find_max_size(sizes, count);
    RETURN_IF_ERROR(row_bytes);
    uint64_t size =
        (uint64_t)count * (INDEX_ARRAY_COUNT * sizeof(int32_t) + 2 * (uint64_t)row_bytes);
    return size <= INT32_MAX ? (int)size : VQS_ERROR_TOO_LONG;
}

int64_t vqs_packet_decoder_load_message(VqsPacketDecoder *decoder, const uint8_t *const *packets,
                                        const int *sizes, int count, int tag, void *workspace,
                                        size_t workspace_size) {
    const VqsModel *model = decoder->model;
    int required_size = vqs_packet_decoder_get_workspace_size(sizes, count);
    RETURN_IF_ERROR(required_size);
    if (tag < VQS_ANY_TAG || tag > UINT16_MAX) return VQS_ERROR_INVALID_ARGUMENT;
    if (count == 0) return VQS_ERROR_TOO_FEW_PACKETS;
    if (!packets || !workspace) return VQS_ERROR_INVALID_ARGUMENT;
    if (workspace_size < (size_t)required_size) return VQS_ERROR_BUFFER_TOO_SMALL;

    int row_bytes = find_max_size(sizes, count);
    int32_t *row_sizes = workspace, *order = row_sizes + count, *scratch = order + count;
    uint8_t *rows = (uint8_t *)(row_sizes + INDEX_ARRAY_COUNT * count);
    RETURN_IF_ERROR(vqs_packet_decoder_reset(decoder));
    for (int row = 0; row < count; row++) {
        if (!is_valid_array(packets[row], sizes[row])) return VQS_ERROR_INVALID_ARGUMENT;
        if (sizes[row]) memcpy(rows + row * row_bytes, packets[row], (size_t)sizes[row]);
        row_sizes[row] = sizes[row];
    }
    int64_t ordered_count = model->kernels->reassemble_message(
        model->decoder_tables, decoder->state, rows, count, row_bytes, row_sizes, count, tag, order,
        count, rows + count * row_bytes, count, row_bytes, scratch,
        SCRATCH_VALUES_PER_PACKET * count);
    RETURN_IF_ERROR(ordered_count);
    decoder->queue = (PacketQueue){rows, row_sizes, order, row_bytes, (int)ordered_count};
    decoder->has_loaded_message = 1;
    return decoder->state->message_sample_count;
}
