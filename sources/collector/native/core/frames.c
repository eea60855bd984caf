#include "frames.h"
#include "connection.h"

static struct {
    struct ks_record records[KS_FRAME_RECORDS];
    struct ks_text_head heads[KS_FRAME_TEXTS];
    char bytes[KS_FRAME_TEXT_BYTES];
} body;

struct packing {
    struct ks_shipment head;
    uint32_t connection, loose_texts, activities;
};

static uint32_t pack_text(struct packing *packing, struct text *text)
{
    if (!text)
        return 0;
    if (text->id && text->sent_to == packing->connection)
        return text->id;
    uint32_t id = text->id ? text->id : KS_TEXT_IDS + packing->loose_texts++;
    text->sent_to = packing->connection;
    body.heads[packing->head.texts++] = (struct ks_text_head){id, text->size, text->type};
    memcpy(body.bytes + packing->head.text_bytes, text->bytes, text->size);
    packing->head.text_bytes += text->size;
    return id;
}

static void pack(struct packing *packing, const struct entry *entry)
{
    struct ks_record *record = &body.records[packing->head.records++];
    *record = entry->record;
    record->name = pack_text(packing, entry->name);
    record->detail =
        entry->detail == entry->name ? record->name : pack_text(packing, entry->detail);
    if (record->link)
        pack_text(packing, text_with_id(record->link));
    packing->activities += record->kind < KS_EXTERNAL && !(record->flags & KS_OPEN);
    entry_release(entry);
}

static bool is_full(const struct ks_shipment *head)
{
    return head->records == KS_FRAME_RECORDS || head->texts + 3 > KS_FRAME_TEXTS ||
           head->text_bytes + 3 * KS_TEXT_BYTES > KS_FRAME_TEXT_BYTES;
}

static bool send_frame(struct packing *packing)
{
    struct ks_shipment *head = &packing->head;
    size_t records = head->records * sizeof *body.records, heads = head->texts * sizeof *body.heads;
    struct ks_frame frame = {KS_MAGIC, KS_VERSION, KS_FRAME_SHIPMENT,
                             (uint32_t)(sizeof *head + records + heads + head->text_bytes)};
    for (size_t reason = 0; reason < KS_DROP_REASONS; reason++)
        head->dropped[reason] = atomic_exchange(&dropped[reason], 0);
    head->flags = (head->flags & ~(uint32_t)KS_CROWDED) | (queue_is_crowded() ? KS_CROWDED : 0);

    char start[sizeof frame + sizeof *head];
    memcpy(start, &frame, sizeof frame);
    memcpy(start + sizeof frame, head, sizeof *head);
    bool sent = connection_send(start, sizeof start) && connection_send(body.records, records) &&
                connection_send(body.heads, heads) && connection_send(body.bytes, head->text_bytes);
    if (!sent) {
        head->dropped[KS_DROP_DISCONNECT] += packing->activities;
        for (size_t reason = 0; reason < KS_DROP_REASONS; reason++)
            dropped[reason] += head->dropped[reason];
    }
    head->records = head->texts = head->text_bytes = packing->loose_texts = packing->activities = 0;
    return sent;
}

bool frames_send(struct queue *queue, struct ks_shipment last, uint32_t connection)
{
    struct packing packing = {.head = last, .connection = connection};
    packing.head.flags &= KS_GPU_ON;
    bool connected = true;
    for (struct chunk *chunk = queue->first; chunk; chunk = chunk_recycle(chunk)) {
        for (size_t at = 0; at < chunk->used; at++) {
            __builtin_prefetch((char *)&chunk->entries[at] + 1024);
            if (connected && is_full(&packing.head))
                connected = send_frame(&packing);
            if (connected)
                pack(&packing, &chunk->entries[at]);
            else
                entry_drop(&chunk->entries[at], KS_DROP_DISCONNECT);
        }
    }
    *queue = (struct queue){0};
    packing.head.flags = last.flags | KS_COMPLETE;
    return connected && send_frame(&packing);
}
