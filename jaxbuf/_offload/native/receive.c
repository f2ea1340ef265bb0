// Copies blocks from the device's ring into a chunk, and drops those that the ring has overwritten.
//
// The call has one `LeafRead` for each column, which says where in a group's row it belongs.
// `call->rows` is how many rows of each stream a column has. `HandOver` in receiving.py explains
// the counts.

#include "jaxbuf.h"

#include <stdlib.h>

static int64_t count_of(const Store *store, void *const *buffers, int which, int64_t stream) {
  return ((const int32_t *)buffers[COUNTS])[which * store->streams + stream];
}

// Returns how many of a stream's new blocks are to be stored. They are the newest.
static int64_t kept(const Store *store, void *const *buffers, int64_t stream) {
  const int64_t gives = count_of(store, buffers, GIVES, stream);
  return larger(smaller(gives, count_of(store, buffers, KEEPS, stream)), 0);
}

// Returns how many of a stream's old blocks are to go. They are the oldest.
static int64_t dropped(const Store *store, void *const *buffers, int64_t stream) {
  const int64_t keeps = count_of(store, buffers, KEEPS, stream);
  const int64_t held = store->held[stream];
  return larger(smaller(held + kept(store, buffers, stream) - keeps, held), 0);
}

static Cell *oldest_cell(const Store *store, int64_t stream, int64_t later) {
  return cell_of(store, stream, (uint32_t)store->next[stream] - store->held[stream] + later);
}

// Adds `change` to the live blocks of a chunk, for each of its blocks that is to go. Returns how
// many full chunks that has left without any, and lists their numbers if `emptied` is given.
static int64_t count_dropped(Store *store, void *const *buffers, int change, int64_t *emptied) {
  int64_t count = 0;
  for (int64_t stream = 0; stream < store->streams; stream++) {
    for (int64_t i = 0, end = dropped(store, buffers, stream); i < end; i++) {
      Chunk *chunk = chunk_at(store, oldest_cell(store, stream, i)->chunk);
      if (!chunk) continue;
      chunk->live += change;
      if (chunk->live || chunk->number == store->filling) continue;
      if (emptied) emptied[count] = chunk->number;
      count++;
    }
  }
  return count;
}

static void forget_dropped(Store *store, void *const *buffers) {
  for (int64_t stream = 0; stream < store->streams; stream++) {
    const int64_t count = dropped(store, buffers, stream);
    for (int64_t i = 0; i < count; i++) oldest_cell(store, stream, i)->chunk = -1;
    store->held[stream] -= count;
  }
}

// Drops the oldest blocks. Lists the chunks that are to be retired, and returns how many they are.
EXPORT int64_t jaxbuf_drop(Store *store, void *const *buffers, int64_t *emptied) {
  const int64_t count = count_dropped(store, buffers, -1, emptied);
  forget_dropped(store, buffers);
  return count;
}

typedef struct {
  Job job;
  const Store *store;
  const Call *call;
  void *const *buffers;
  const Chunk *chunk;
  int64_t count;
  int64_t *source;  // Where in the columns each of the chunk's next `count` blocks begins.
} Append;

static void copy_block(const Append *append, const LeafRead *read, int64_t block) {
  const int64_t rows = append->store->block_rows, width = read->width;
  const int64_t row_bytes = append->store->groups[read->group].row_bytes;
  const char *from = append->buffers[GIVEN_COLUMNS + read->column];
  from += append->source[block] * width;
  char *to = append->chunk->parts[read->group].data + read->offset;
  to += (append->chunk->filled + block) * rows * row_bytes;
  if (width == row_bytes)
    memcpy(to, from, rows * width);
  else if (width == 1)
    for (int64_t row = 0; row < rows; row++) to[row * row_bytes] = from[row];
  else
    for (int64_t row = 0; row < rows; row++)
      copy_bytes(to + row * row_bytes, from + row * width, width);
}

static void copy_blocks(Job *job) {
  const Append *append = (const Append *)job;
  for (int64_t task; (task = take_task(job)) >= 0;) {
    const int64_t end = append->count * (task + 1) / job->tasks;
    for (int64_t block = append->count * task / job->tasks; block < end; block++)
      for (int64_t i = 0; i < append->call->reads; i++)
        copy_block(append, &append->call->read[i], block);
  }
}

static int64_t most_given(const Store *store, void *const *buffers) {
  int64_t most = 0;
  for (int64_t stream = 0; stream < store->streams; stream++)
    most = larger(most, count_of(store, buffers, GIVES, stream));
  return most;
}

// Appends new blocks to the chunk that is being filled, until that is full. It takes each stream's
// first block, then each one's second, and so on, and skips the `done` blocks that earlier calls
// have taken. `source` has room for a chunk's blocks. Returns how many blocks it has appended.
EXPORT int64_t jaxbuf_append(Store *store, const Call *call, void *const *buffers, int64_t done,
                             int64_t *source) {
  Chunk *chunk = chunk_at(store, store->filling);
  Append append = {{copy_blocks}, store, call, buffers, chunk, 0, source};
  const int64_t room = store->chunk_blocks - chunk->filled;
  const int64_t ring_blocks = call->rows / store->block_rows;
  for (int64_t turn = 0, turns = most_given(store, buffers); turn < turns; turn++) {
    for (int64_t stream = 0; stream < store->streams && append.count < room; stream++) {
      const int64_t gives = count_of(store, buffers, GIVES, stream);
      if (turn >= gives || turn < gives - kept(store, buffers, stream) || done-- > 0) continue;
      const uint32_t begins = count_of(store, buffers, BEGINS, stream);
      const int64_t in_ring = (begins / store->block_rows + turn) % ring_blocks;
      const uint32_t number = (uint32_t)store->next[stream] + turn;
      const int64_t position = chunk->filled + append.count;
      Cell *cell = cell_of(store, stream, number);
      *cell = (Cell){chunk->number, number, position};
      chunk->cells[position] = cell - store->index;
      source[append.count++] = stream * call->rows + in_ring * store->block_rows;
    }
  }
  int64_t block_bytes = 0;
  for (int64_t i = 0; i < call->reads; i++) block_bytes += store->block_rows * call->read[i].width;
  run_job(&append.job, append.count * block_bytes, append.count);
  chunk->filled += append.count;
  chunk->live += append.count;
  return append.count;
}

// Returns how many blocks a hand-over appends.
EXPORT int64_t jaxbuf_count_kept(const Store *store, void *const *buffers) {
  int64_t blocks = 0;
  for (int64_t stream = 0; stream < store->streams; stream++)
    blocks += kept(store, buffers, stream);
  return blocks;
}

// Counts the new blocks, once all have been appended.
EXPORT void jaxbuf_end_hand_over(Store *store, void *const *buffers) {
  for (int64_t stream = 0; stream < store->streams; stream++) {
    store->next[stream] += (uint32_t)count_of(store, buffers, GIVES, stream);
    store->held[stream] += kept(store, buffers, stream);
  }
}

// Serves a hand-over that fills no chunk and empties none. The others need Python, which makes,
// seals and deletes chunks.
int receive(Store *store, const Call *call, void *const *buffers) {
  uint32_t *next_handle = buffers[GIVEN_COLUMNS + call->columns];
  memcpy(next_handle, buffers[HANDLE], HANDLE_WORDS * sizeof *next_handle);
  if (!most_given(store, buffers)) return 1;  // It is the turn of another lane.

  const Chunk *chunk = chunk_at(store, store->filling);
  const int is_current = next_handle[VERSION] == store->history->version;
  if (!chunk || !is_current || !reads_fit(store, call)) return 0;
  const int64_t blocks = jaxbuf_count_kept(store, buffers);
  if (chunk->filled + blocks >= store->chunk_blocks) return 0;
  int64_t *source = malloc(blocks * sizeof *source + 1);
  if (!source) return 0;
  const int empties_a_chunk = count_dropped(store, buffers, -1, NULL) > 0;
  if (empties_a_chunk) {
    count_dropped(store, buffers, +1, NULL);  // Python is to find the store as it was.
  } else {
    forget_dropped(store, buffers);
    jaxbuf_append(store, call, buffers, 0, source);
    jaxbuf_end_hand_over(store, buffers);
    advance(store, 0, next_handle);
  }
  free(source);
  return !empties_a_chunk;
}
