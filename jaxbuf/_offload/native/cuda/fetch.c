// Serves reads. Only the *far* rows cross: those that the card's ring no longer has.
//
// Each result holds its far rows *packed*, from its first row on, and its other rows are not
// written. One more result gives each wanted row's *place* among the packed ones, or -1. The
// program takes the rows from there.
//
// If the batch was drawn ahead, its rows are on the card already, packed in the same way, and they
// come first. Behind them come the rows that the draw lacks: those that have left the ring since,
// or that the read asks for instead, as with another `n`. So on the card a result has room for
// twice its rows.

#include "card.h"

static const int64_t NOT_FAR = INT64_MIN;
static const double MOST_SHARED_BY_CHANCE = 0.25;

static int32_t *places_of(const Crossing *crossing, int64_t lane) {
  return lane_on_host(crossing, lane, crossing->layout->buffers - 1);
}

// Gives each far row a name that, unlike its age, stays the same when steps are added.
static void name_rows(Crossing *crossing, int64_t lane) {
  const Layout *layout = crossing->layout;
  const int64_t rows = crossing->call->rows;
  const int32_t *streams = lane_on_host(crossing, lane, ROWS), *ages = streams + rows;
  const int32_t *fresh = lane_on_host(crossing, lane, FRESH);
  const int32_t *handed = lane_on_host(crossing, lane, HANDED);
  int64_t *names = crossing->row_names + lane * rows;
  for (int64_t i = 0; i < rows; i++) {
    const int64_t stream = streams[i];
    names[i] = NOT_FAR;
    if (stream < 0 || stream >= layout->streams || ages[i] <= layout->device_rows) continue;
    const int64_t time = handed[stream] * layout->block_rows + fresh[stream] - ages[i];
    names[i] = time * layout->streams + stream;
  }
}

// Returns whether the host now knows which rows are wanted.
int download_wanted_rows(Crossing *crossing) {
  download(crossing, HANDLE, COLUMNS);
  if (!wait_for_downloads(crossing)) return 0;
  for (int64_t lane = 0; lane < crossing->layout->lanes; lane++) name_rows(crossing, lane);
  return 1;
}

int64_t far_rows(const Crossing *crossing) {
  int64_t far = 0;
  for (int64_t i = 0; i < crossing->layout->lanes * crossing->call->rows; i++)
    far += crossing->row_names[i] != NOT_FAR;
  return far;
}

static int is_same_call(const Crossing *first, const Crossing *second) {
  const Call *call = first->call;
  return call->reads == second->call->reads && call->rows == second->call->rows &&
         !memcmp(call->read, second->call->read, call->reads * sizeof *call->read) &&
         !memcmp(first->layout, second->layout, sizeof(Layout));
}

// Returns whether a draw of the same call has asked for the very row that a read wants at some
// position. A draw fetches no writable leaf, so one name in one store always has the same bytes.
static int was_drawn(const Crossing *read, const Crossing *drawn, int64_t lane, int64_t position) {
  const int64_t i = lane * read->call->rows + position;
  return read->row_names[i] != NOT_FAR && read->row_names[i] == drawn->row_names[i] &&
         store_name(read, lane) == store_name(drawn, lane);
}

// Returns how many of a read's rows a draw has asked for. A few in common are mere chance, and
// count as none, which leaves that draw to its own read.
int64_t shared_rows(const Crossing *read, const Crossing *drawn) {
  if (!is_same_call(read, drawn)) return 0;
  int64_t shared = 0;
  for (int64_t lane = 0; lane < read->layout->lanes; lane++)
    for (int64_t i = 0; i < read->call->rows; i++) shared += was_drawn(read, drawn, lane, i);
  return shared >= MOST_SHARED_BY_CHANCE * far_rows(drawn) ? shared : 0;
}

// Returns how many rows of one result a draw has brought to the card.
static int64_t already_packed(const Crossing *drawn, int64_t lane, int64_t read) {
  return drawn ? drawn->packed[lane * drawn->call->reads + read] : 0;
}

// Gives a read's far rows their places. Of its wanted rows it keeps those that are still to be
// gathered, at the front, and returns how many they are.
static int64_t pack_read(Crossing *crossing, const Crossing *drawn, int64_t lane, int64_t number) {
  const LeafRead *read = &crossing->call->read[number];
  const int64_t rows = crossing->call->rows;
  int32_t *streams = lane_on_host(crossing, lane, ROWS), *ages = streams + rows;
  int32_t *places = places_of(crossing, lane);
  int64_t missing = 0;
  for (int64_t i = read->begin; i < read->begin + read->rows; i++) {
    if (crossing->row_names[lane * rows + i] == NOT_FAR) continue;
    if (drawn && was_drawn(crossing, drawn, lane, i)) {
      places[i] = places_of(drawn, lane)[i];
      continue;
    }
    places[i] = already_packed(drawn, lane, number) + missing;
    streams[read->begin + missing] = streams[i];
    ages[read->begin + missing] = ages[i];
    missing++;
  }
  for (int64_t i = missing; i < read->rows; i++) streams[read->begin + i] = -1;
  return missing;
}

// Returns the number of the first read that wants the same rows as some read.
static int64_t first_alike(const Call *call, int64_t number) {
  int64_t first = 0;
  const LeafRead *read = &call->read[number];
  while (call->read[first].begin != read->begin || call->read[first].rows != read->rows) first++;
  return first;
}

// Packs the far rows of all lanes. Fills `trimmed` with a call that gathers just those which a draw
// has not brought, and returns how many they are.
int64_t pack_rows(Crossing *crossing, const Crossing *drawn, Call *trimmed) {
  const Call *call = crossing->call;
  memcpy(trimmed, call, size_of_call(call));
  trimmed->kind = GATHER;
  for (int64_t i = 0; i < call->reads; i++) trimmed->read[i].rows = 0;
  int64_t total = 0;
  for (int64_t lane = 0; lane < crossing->layout->lanes; lane++) {
    int64_t *packed = crossing->packed + lane * call->reads;
    memset(places_of(crossing, lane), -1, call->rows * sizeof(int32_t));
    for (int64_t i = 0; i < call->reads; i++) {
      const int64_t first = first_alike(call, i), already = already_packed(drawn, lane, i);
      packed[i] = first < i ? packed[first] : already + pack_read(crossing, drawn, lane, i);
      trimmed->read[i].rows = larger(trimmed->read[i].rows, packed[i] - already);
      total += packed[i] - already;
    }
  }
  return total;
}

// Queues the copies that fill the results: from the draw's memory on the card, and from the host.
void upload_rows(Crossing *crossing, const Crossing *drawn) {
  const Call *call = crossing->call;
  Failure *failure = &crossing->failure;
  for (int64_t lane = 0; lane < crossing->layout->lanes; lane++) {
    for (int64_t i = 0; i < call->reads; i++) {
      const int64_t buffer = COLUMNS + i, width = call->read[i].width;
      const CUdeviceptr result = lane_on_card(crossing, lane, buffer);
      const int64_t on_card = already_packed(drawn, lane, i) * width;
      const int64_t on_host = crossing->packed[lane * call->reads + i] * width - on_card;
      if (on_card)
        DRIVE(failure, cuMemcpyDtoDAsync, result, lane_on_card(drawn, lane, buffer), on_card,
              crossing->stream);
      if (on_host)
        DRIVE(failure, cuMemcpyHtoDAsync, result + on_card, lane_on_host(crossing, lane, buffer),
              on_host, crossing->stream);
    }
  }
}

void cross_read(Crossing *crossing) {
  if (!download_wanted_rows(crossing)) return;
  Crossing *drawn = take_drawn(crossing);
  int64_t room[size_of_call(crossing->call) / sizeof(int64_t)];
  Call *trimmed = (Call *)room;
  if (pack_rows(crossing, drawn, trimmed)) serve_on_host(crossing, trimmed);
  upload_rows(crossing, drawn);
  upload(crossing, crossing->layout->buffers - 1, crossing->layout->buffers);
  if (drawn) end_crossing(drawn, &crossing->failure);
}
