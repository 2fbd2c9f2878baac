// Every way to write, and the end of a stream.
#include "check.h"

static void claims(pair p) {
  void *data;
  OK(tidegate_claim(p.out, 0, 100, TIDEGATE_FOREVER, &data));
  memcpy(data, "lost", 4);
  OK(tidegate_abandon(p.out));
  REFUSED(tidegate_commit(p.out, 4), "no claim");

  OK(tidegate_claim(p.out, 0, 100, 0, &data));
  REFUSED(tidegate_write(p.out, 0, "x", 1, 0), "claim");
  REFUSED(tidegate_commit(p.out, 101), "101");
  memcpy(data, "in place", 8);
  OK(tidegate_commit(p.out, 8));
  arrives(p, "in place");
  CHECK(tidegate_claim(p.out, 0, 1 << 20, 0, &data) == TIDEGATE_RECORD_TOO_LARGE && !data);
}

// More records than one item holds.
static void runs(pair p) {
  enum { COUNT = 1000 };
  static int numbers[COUNT];
  static tidegate_record records[COUNT];
  for (int i = 0; i < COUNT; i++) {
    numbers[i] = i;
    records[i] = (tidegate_record){&numbers[i], sizeof(int), -i, i % 2};
  }
  size_t written;
  OK(tidegate_write_many(p.out, 0, records, COUNT, TIDEGATE_FOREVER, &written));
  CHECK(written == COUNT);
  OK(tidegate_flush(p.out));
  for (int read = 0; read < COUNT;) {
    const tidegate_item *item = next(p.gate);
    for (const tidegate_record *record = item->records; record < item->records + item->count;
         record++, read++) {
      CHECK(*(const int *)record->data == read && record->has_timestamp == read % 2);
      CHECK(record->timestamp == (read % 2 ? -read : 0));
    }
  }
}

static void events(pair p) {
  const tidegate_event all[] = {
      {TIDEGATE_BARRIER, TIDEGATE_ALIGNED, 7, -3, {"where", 5}},
      {.kind = TIDEGATE_CANCEL_CHECKPOINT, .id = 8},
      {.kind = TIDEGATE_WATERMARK, .timestamp = 42},
      {.kind = TIDEGATE_IDLE},
      {.kind = TIDEGATE_ACTIVE},
      {.kind = TIDEGATE_USER_EVENT, .payload = {"mine", 4}},
      {.kind = TIDEGATE_END_OF_DATA},
  };
  for (const tidegate_event *sent = all; sent < all + sizeof all / sizeof *all; sent++) {
    OK(tidegate_emit(p.out, TIDEGATE_ALL, sent, TIDEGATE_FOREVER));
    const tidegate_event *got = &next(p.gate)->event;
    CHECK(got->kind == sent->kind && got->flags == sent->flags && got->id == sent->id);
    CHECK(got->timestamp == sent->timestamp);
    CHECK(says(got->payload.data, got->payload.size, sent->payload.data ? sent->payload.data : ""));
  }
}

int main(int argc, char **argv) {
  CHECK(argc > 1);
  pair p = open_pair(argv[1], OPTIONS("flush=manual"));
  OK(tidegate_write(p.out, 0, "copied", 6, TIDEGATE_FOREVER));
  CHECK(!arrives(p, "copied")->has_timestamp);
  OK(tidegate_write(p.out, TIDEGATE_ROUND_ROBIN, NULL, 0, 0));
  arrives(p, "");
  OK(tidegate_write_gather(p.out, 0, (tidegate_bytes[]){{"tide", 4}, {NULL, 0}, {"gate", 4}}, 3, 0));
  arrives(p, "tidegate");
  claims(p);
  runs(p);
  events(p);

  tidegate_finish *finish;
  OK(tidegate_partition_finish(p.out, NULL, &finish));
  p.out = NULL;
  CHECK(tidegate_finish_wait(finish, 0) == TIDEGATE_TIMED_OUT);
  CHECK(next(p.gate)->event.kind == TIDEGATE_CHANNEL_END);
  const tidegate_item *item;
  CHECK(tidegate_gate_read(p.gate, TIDEGATE_FOREVER, &item) == TIDEGATE_END && !item);
  OK(tidegate_finish_wait(finish, TIDEGATE_FOREVER));
  tidegate_finish_free(finish);
  free_pair(p);
}
