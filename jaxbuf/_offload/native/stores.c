// Finds a store by its name, and rows in its index.

#include "jaxbuf.h"

#include <stdlib.h>

// A store's lock. Entries are reused and never freed, so a thread may wait for any one's lock.
struct Entry {
  Entry *next;
  uint64_t name;  // 0 if the entry is vacant. buckets_lock guards it.
  pthread_mutex_t lock;
  Store *store;  // NULL once the store is closed. `lock` guards it.
};

enum { BUCKETS = 256 };
static Entry *buckets[BUCKETS];
static pthread_mutex_t buckets_lock = PTHREAD_MUTEX_INITIALIZER;

// It needs buckets_lock.
static Entry *first_named(Entry *entry, uint64_t name) {
  while (entry && entry->name != name) entry = entry->next;
  return entry;
}

EXPORT void jaxbuf_lock(Entry *entry) { pthread_mutex_lock(&entry->lock); }
EXPORT int jaxbuf_try_lock(Entry *entry) { return !pthread_mutex_trylock(&entry->lock); }
void jaxbuf_unlock(Entry *entry) { pthread_mutex_unlock(&entry->lock); }

// Returns whether a store has not been closed, without waiting for its lock.
int is_open(uint64_t name) {
  pthread_mutex_lock(&buckets_lock);
  const int found = name && first_named(buckets[name % BUCKETS], name);
  pthread_mutex_unlock(&buckets_lock);
  return found;
}

// Returns the store with a name, and sets `entry` to its lock, which it has taken. Or returns NULL.
Store *lock_store(uint64_t name, Entry **entry) {
  pthread_mutex_lock(&buckets_lock);
  *entry = first_named(buckets[name % BUCKETS], name);
  pthread_mutex_unlock(&buckets_lock);
  if (!*entry) return NULL;
  jaxbuf_lock(*entry);
  Store *store = (*entry)->store;
  if (store && store->name == name) return store;
  jaxbuf_unlock(*entry);  // The store was closed in the meantime.
  return NULL;
}

// Lets calls find a store. Returns its lock, or NULL if there is no memory.
EXPORT Entry *jaxbuf_open(Store *store) {
  Entry **bucket = &buckets[store->name % BUCKETS];
  pthread_mutex_lock(&buckets_lock);
  Entry *entry = first_named(*bucket, 0);
  if (!entry && (entry = calloc(1, sizeof *entry))) {
    pthread_mutex_init(&entry->lock, NULL);
    entry->next = *bucket;
    *bucket = entry;
  }
  if (entry) entry->name = store->name;
  pthread_mutex_unlock(&buckets_lock);
  if (!entry) return NULL;
  jaxbuf_lock(entry);
  entry->store = store;
  jaxbuf_unlock(entry);
  return entry;
}

// Makes sure that no call finds the store again. The caller holds the lock, and loses it here.
EXPORT void jaxbuf_close(Entry *entry) {
  entry->store = NULL;
  jaxbuf_unlock(entry);
  pthread_mutex_lock(&buckets_lock);
  entry->name = 0;
  pthread_mutex_unlock(&buckets_lock);
}

// A forked child has none of the stores, and none of the threads that may have held a lock.
void forget_all_stores(void) {
  memset(buckets, 0, sizeof buckets);
  pthread_mutex_init(&buckets_lock, NULL);
}

// Returns whether a call's leaves lie within the store's rows. A handle may be another buffer's.
int reads_fit(const Store *store, const Call *call) {
  for (const LeafRead *read = call->read; read < call->read + call->reads; read++) {
    if (read->group >= store->group_count) return 0;
    if (read->offset + read->width > store->groups[read->group].row_bytes) return 0;
  }
  return 1;
}

// Returns where each of a call's rows is, for the caller to free. Returns NULL if one of them
// should be in a chunk and is not. With `also_recent`, a row that was handed over counts as being
// in its chunk, even if the device still has it too.
Place *locate(const Store *store, const Call *call, void *const *buffers, int also_recent) {
  const int32_t *streams = buffers[ROWS], *ages = streams + call->rows;
  const int32_t *head = buffers[HEAD], *fresh = buffers[FRESH], *handed = buffers[HANDED];
  const int64_t ring = store->device_rows;
  const uint32_t block_rows = store->block_rows;
  Place *places = reads_fit(store, call) ? malloc(call->rows * sizeof *places + 1) : NULL;
  for (int64_t i = 0; places && i < call->rows; i++) {
    const int64_t stream = streams[i], age = ages[i];
    places[i] = (Place){NULL, -1};
    if (stream < 0 || stream >= store->streams) continue;
    if (age <= (also_recent ? fresh[stream] : ring)) {
      const int64_t slot = head[stream] - age + (head[stream] < age ? ring : 0);
      if (slot >= 0 && slot < ring) places[i].row = stream * ring + slot;
      continue;
    }
    const uint32_t behind = age - fresh[stream] - 1;  // The newest row that was handed over has 0.
    const uint32_t number = (uint32_t)handed[stream] - 1 - behind / block_rows;
    const Cell cell = *cell_of(store, stream, number);
    const Chunk *chunk = chunk_at(store, cell.chunk);
    if (!chunk || (uint32_t)cell.number != number || age <= fresh[stream]) {
      free(places);
      return NULL;
    }
    places[i] = (Place){chunk, (cell.position + 1ll) * block_rows - 1 - behind % block_rows};
  }
  return places;
}

// Moves on to the store's next version, as `History.advance` does, and writes it into a handle.
void advance(Store *store, int updates, uint32_t *next_handle) {
  History *history = store->history;
  history->changes_since_update = updates ? 0 : history->changes_since_update + 1;
  history->half_updated = 0;
  next_handle[VERSION] = ++history->version;
}
