// Knows the address of every block, and finds the rows that a call asks for.

#include "jaxbuf.h"

#include <stdlib.h>
#include <string.h>

enum { BUCKETS = 256 };
static Table *buckets[BUCKETS];  // Tables are never freed, so a reader may wait for any one's lock.
static pthread_mutex_t buckets_lock = PTHREAD_MUTEX_INITIALIZER;

static int serves(const Table *table, uint64_t name, int64_t group) {
  return table->cell && table->name == name && table->group == group;
}

// Returns the open table of a store's group, locked, or NULL.
static Table *lock_named(uint64_t name, int64_t group) {
  pthread_mutex_lock(&buckets_lock);
  Table *table = buckets[name % BUCKETS];
  while (table && !serves(table, name, group)) table = table->next;
  pthread_mutex_unlock(&buckets_lock);
  if (!table) return NULL;
  pthread_mutex_lock(&table->lock);
  if (serves(table, name, group)) return table;
  unlock_table(table);  // It was closed in the meantime.
  return NULL;
}

// Returns the table that a call names, locked, or NULL.
Table *lock_table(const Call *call, void *const *buffers) {
  const uint32_t *handle = buffers[HANDLE];
  return lock_named((uint64_t)handle[0] << 32 | handle[1], call->group);
}

void unlock_table(Table *table) { pthread_mutex_unlock(&table->lock); }

// Returns a closed table of a bucket, which may be new, or NULL. It needs buckets_lock.
static Table *vacant_table(Table **bucket) {
  for (Table *table = *bucket; table; table = table->next)
    if (!table->cell) return table;
  Table *table = calloc(1, sizeof *table);
  if (!table) return NULL;
  pthread_mutex_init(&table->lock, NULL);
  table->next = *bucket;
  *bucket = table;
  return table;
}

// Returns 0 if there is no memory for the table. `cells` is a power of two.
EXPORT int jaxbuf_open(uint64_t name, int64_t group, int64_t streams, int64_t cells,
                       int64_t block_rows, int64_t device_rows, int64_t row_bytes,
                       int64_t has_files) {
  pthread_mutex_lock(&buckets_lock);
  Table *table = vacant_table(&buckets[name % BUCKETS]);
  Cell *cell = table ? calloc(streams * cells, sizeof *cell) : NULL;
  if (cell) {
    pthread_mutex_lock(&table->lock);
    table->name = name;
    table->group = group;
    table->streams = streams;
    table->cells = cells;
    table->block_rows = block_rows;
    table->device_rows = device_rows;
    table->row_bytes = row_bytes;
    table->has_files = has_files;
    table->cell = cell;
    table->cache = (CacheGuess){0};
    unlock_table(table);
  }
  pthread_mutex_unlock(&buckets_lock);
  return cell != NULL;
}

// It needs buckets_lock.
static void close_table(Table *table) {
  pthread_mutex_lock(&table->lock);
  free(table->cell);
  table->cell = NULL;
  unlock_table(table);
}

EXPORT void jaxbuf_close(uint64_t name, int64_t group) {
  pthread_mutex_lock(&buckets_lock);
  for (Table *table = buckets[name % BUCKETS]; table; table = table->next)
    if (serves(table, name, group)) close_table(table);
  pthread_mutex_unlock(&buckets_lock);
}

void close_all_tables(void) {
  pthread_mutex_lock(&buckets_lock);
  for (int i = 0; i < BUCKETS; i++)
    for (Table *table = buckets[i]; table; table = table->next) close_table(table);
  pthread_mutex_unlock(&buckets_lock);
}

// A forked child has none of the stores, and none of the threads that may have held a lock.
void forget_all_tables(void) {
  memset(buckets, 0, sizeof buckets);
  pthread_mutex_init(&buckets_lock, NULL);
}

// `blocks` is [3, count]: cells, block numbers, and positions in the chunk that begins at `base`.
// A `base` of NULL takes the blocks out.
EXPORT void jaxbuf_point(uint64_t name, int64_t group, const int64_t *blocks, int64_t count,
                         const char *base) {
  Table *table = lock_named(name, group);
  if (!table) return;
  const int64_t *cells = blocks, *numbers = blocks + count, *positions = blocks + 2 * count;
  const int64_t block_bytes = table->block_rows * table->row_bytes;
  for (int64_t i = 0; i < count; i++) {
    if (cells[i] < 0 || cells[i] >= table->streams * table->cells) continue;
    const char *address = base ? base + positions[i] * block_bytes : NULL;
    table->cell[cells[i]] = (Cell){address, (uint32_t)numbers[i]};
  }
  unlock_table(table);
}

// Both arrays are NULL if there is no memory.
Places allocate_places(const Call *call) {
  const char **memory = malloc(2 * call->rows * sizeof *memory + 1);
  return (Places){memory, memory ? (intptr_t *)(memory + call->rows) : NULL};
}

void free_places(Places places) { free(places.in_block); }

// Fills `places`, and returns how many rows should be in a block and are not.
int64_t locate(const Table *table, const Call *call, void *const *buffers, Places places) {
  const int32_t *streams = buffers[ROWS], *ages = streams + call->rows;
  const int32_t *head = buffers[HEAD], *fresh = buffers[FRESH], *handed = buffers[HANDED];
  const int64_t count = call->rows, ring = table->device_rows, cells = table->cells;
  const uint32_t block_rows = table->block_rows;
  int64_t missing = 0;
  for (int64_t i = 0; i < count; i++) {
    const int64_t stream = streams[i], age = ages[i];
    places.in_block[i] = NULL;
    places.in_ring[i] = -1;
    if (stream < 0 || stream >= table->streams) continue;
    if (age <= ring) {
      int64_t slot = head[stream] - age + (head[stream] < age ? ring : 0);
      if (slot >= 0 && slot < ring) places.in_ring[i] = stream * ring + slot;
      continue;
    }
    uint32_t behind = age - fresh[stream] - 1;  // The newest row that was handed over has 0.
    uint32_t number = (uint32_t)handed[stream] - 1 - behind / block_rows;
    Cell cell = table->cell[stream * cells + (number & (cells - 1))];
    if (cell.address && cell.number == number && age > fresh[stream])
      places.in_block[i] = cell.address + (block_rows - 1 - behind % block_rows) * table->row_bytes;
    else
      missing++;
  }
  return missing;
}
