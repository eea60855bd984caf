/* The agent's few loops that NumPy cannot do. No Python in here: loops.py calls them by ctypes,
 * checks their arguments, and says what each one saves. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default")))

static size_t slot_of(int64_t key, int bits)
{
    return (uint64_t)key * 0x9e3779b97f4a7c15u >> (64 - bits);
}

/* Returns the number of distinct keys, or -1 without memory. */
EXPORT int64_t group_rows(const int64_t *keys, int64_t size, int64_t *firsts, uint32_t *index)
{
    struct slot {
        int64_t key;
        uint32_t number; /* from 1 */
    } *table = NULL;
    int bits = 8;
    int64_t count = 0;
    for (int64_t row = 0; row < size; row++) {
        if (!table || 4 * count > (int64_t)1 << bits) {
            free(table);
            if (!(table = calloc((size_t)1 << (bits += 2), sizeof *table)))
                return -1;
            for (int64_t known = 0; known < count; known++) {
                size_t at = slot_of(keys[firsts[known]], bits);
                while (table[at].number)
                    at = (at + 1) & (((size_t)1 << bits) - 1);
                table[at] = (struct slot){keys[firsts[known]], (uint32_t)known + 1};
            }
        }
        size_t at = slot_of(keys[row], bits);
        while (table[at].number && table[at].key != keys[row])
            at = (at + 1) & (((size_t)1 << bits) - 1);
        if (!table[at].number) {
            firsts[count++] = row;
            table[at] = (struct slot){keys[row], (uint32_t)count};
        }
        index[row] = table[at].number - 1;
    }
    free(table);
    return count;
}

/* Intervals are ordered by start, outer ones first. `parents` is scratch, with one for each. */
EXPORT void innermost(const int64_t *starts, const int64_t *ends, int64_t size, int64_t *parents,
                      const int64_t *times, int64_t asked, int64_t *found)
{
    /* A parent is the latest earlier interval that outlasts this one. */
    for (int64_t at = 0; at < size; at++) {
        int64_t outer = at - 1;
        while (outer >= 0 && ends[outer] <= ends[at])
            outer = parents[outer];
        parents[at] = outer;
    }
    int64_t begun = 0;
    for (int64_t row = 0; row < asked; row++) {
        int64_t time = times[row], low = begun, high = begun, step = 1;
        /* Times mostly come in order, so the search spreads out from the last answer. */
        for (; high < size && starts[high] <= time; step *= 2)
            low = high + 1, high = high + step < size ? high + step : size;
        for (; low > 0 && starts[low - 1] > time; step *= 2)
            high = low - 1, low = low > step ? low - step : 0;
        while (low < high) {
            int64_t middle = low + (high - low) / 2;
            if (starts[middle] <= time)
                low = middle + 1;
            else
                high = middle;
        }
        int64_t at = (begun = low) - 1;
        while (at >= 0 && ends[at] <= time)
            at = parents[at];
        found[row] = at;
    }
}

/* Ordered as above. Clears `fits` for each that would cross an earlier one that fits. */
EXPORT void first_fit(const int64_t *starts, const int64_t *ends, int64_t size, int64_t *open_ends,
                      uint8_t *fits)
{
    for (int64_t at = 0, depth = 0; at < size; at++) {
        while (depth && open_ends[depth - 1] <= starts[at])
            depth--;
        if (fits[at] && (fits[at] = !depth || ends[at] <= open_ends[depth - 1]))
            open_ends[depth++] = ends[at];
    }
}

enum sort { LITERAL, TEXT, WHOLE, THOUSANDTHS, UNCOMMA };

struct piece {
    int64_t sort;
    const char *text; /* a literal, all the texts, or what goes before a number */
    int64_t size;
    const int64_t *numbers; /* or, for texts, where each begins */
    const uint32_t *index;
    int64_t after; /* a character that follows a number, or 0 */
};

#define PAIRS(x) x "0" x "1" x "2" x "3" x "4" x "5" x "6" x "7" x "8" x "9"
static const char pairs[] = PAIRS("0") PAIRS("1") PAIRS("2") PAIRS("3") PAIRS("4") PAIRS("5")
    PAIRS("6") PAIRS("7") PAIRS("8") PAIRS("9");

/* Most pieces are short, and a copy of fixed size is one instruction. Both sides have the slack. */
#define SLACK 32
static inline char *put(char *out, const char *text, int64_t size)
{
    if (size <= SLACK)
        memcpy(out, text, SLACK);
    else
        memcpy(out, text, (size_t)size);
    return out + size;
}

static inline char *put_whole(char *out, uint64_t number)
{
    char digits[20 + SLACK], *first = digits + 20;
    for (; number >= 100; number /= 100)
        memcpy(first -= 2, pairs + 2 * (number % 100), 2);
    memcpy(first -= 2, pairs + 2 * number, 2);
    first += number < 10;
    return put(out, first, digits + 20 - first);
}

/* Writes each row's pieces in turn, and returns how many bytes. A negative number is left out. */
EXPORT int64_t join_pieces(const struct piece *pieces, int64_t count, int64_t first, int64_t last,
                     char *text)
{
    char *out = text;
    for (int64_t row = first; row < last; row++) {
        for (const struct piece *piece = pieces; piece < pieces + count; piece++) {
            if (piece->sort == TEXT) {
                const int64_t *edges = piece->numbers + piece->index[row];
                out = put(out, piece->text + edges[0], edges[1] - edges[0]);
            } else if (piece->sort == LITERAL || piece->sort == UNCOMMA) {
                out -= piece->sort == UNCOMMA && out > text && out[-1] == ',';
                out = put(out, piece->text, piece->size);
            } else if (piece->numbers[row] >= 0) {
                uint64_t number = (uint64_t)piece->numbers[row];
                out = put(out, piece->text, piece->size);
                out = put_whole(out, piece->sort == WHOLE ? number : number / 1000);
                if (piece->sort == THOUSANDTHS) {
                    out[0] = '.', out[1] = (char)('0' + number / 100 % 10);
                    out = (char *)memcpy(out + 2, pairs + 2 * (number % 100), 2) + 2;
                }
                *out = (char)piece->after;
                out += piece->after != 0;
            }
        }
    }
    return out - text;
}

/* `times` start at 0 and `reached_by` at -1. Edges are ordered by their source, and `firsts` has
 * each node's first. `missing` counts each node's incoming edges. Returns the nodes that it reached. */
EXPORT int64_t longest_paths(int64_t nodes, const int64_t *firsts, const int64_t *targets,
                             const int64_t *lengths, int64_t *missing, int64_t *ready,
                             int64_t *times, int64_t *reached_by)
{
    int64_t count = 0, reached = 0;
    for (int64_t node = 0; node < nodes; node++)
        if (!missing[node])
            ready[count++] = node;
    for (; count; reached++) {
        int64_t node = ready[--count];
        for (int64_t edge = firsts[node]; edge < firsts[node + 1]; edge++) {
            int64_t target = targets[edge], time = times[node] + lengths[edge];
            if (reached_by[target] < 0 || time > times[target]) {
                times[target] = time;
                reached_by[target] = edge;
            }
            if (!--missing[target])
                ready[count++] = target;
        }
    }
    return reached;
}

static const char *past_space(const char *at)
{
    while (*at == ' ' || *at == '\n' || *at == '\t' || *at == '\r')
        at++;
    return at;
}

/* Each row is valid JSON and a NUL, and `keys` are quoted, each with a NUL. Returns `out`'s size. */
EXPORT int64_t mask_numbers(const char *text, int64_t rows, const char *keys, int64_t key_count,
                            int64_t *numbers, char *out)
{
    const char *at = text, *copied = text;
    char *end = out;
    for (int64_t row = 0, depth = 0; row < rows;) {
        const char *first = at++;
        row += !*first;
        depth += (*first == '{' || *first == '[') - (*first == '}' || *first == ']');
        if (*first != '"')
            continue;
        for (; *at && *at != '"'; at++)
            at += *at == '\\' && at[1];
        at += *at == '"';
        const char *value = past_space(at), *key = keys;
        if (depth != 1 || *value != ':')
            continue;
        int64_t slot = 0, number = 0;
        for (; slot < key_count && (key[1] != first[1] || strncmp(key, first, (size_t)(at - first)));
             slot++)
            key += strlen(key) + 1;
        const char *digit = value = past_space(value + 1);
        for (; slot < key_count && *digit >= '0' && *digit <= '9' && digit - value < 18; digit++)
            number = 10 * number + (*digit - '0');
        if (digit == value || (*past_space(digit) != ',' && *past_space(digit) != '}'))
            continue;
        numbers[slot * rows + row] = number;
        end = (char *)memcpy(end, copied, (size_t)(value - copied)) + (value - copied);
        *end++ = number ? '1' : '0';
        at = copied = digit;
    }
    memcpy(end, copied, (size_t)(at - copied));
    return end - out + (at - copied);
}
