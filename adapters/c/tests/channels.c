// Channels that are added, replaced, shared, appended to or never read, task events, and metrics.
#include "check.h"

static void expect_text(tidegate_code code, char **text, const char *part) {
  CHECK(code == TIDEGATE_OK && strstr(*text, part));
  tidegate_text_free(*text);
}

static void come_and_go(const char *address) {
  pair p = open_pair(address, OPTIONS("subpartitions=3", "task_events=true"));
  tidegate_handle *handle;
  tidegate_task_events *events;
  tidegate_kept *payload;
  size_t number;
  OK(tidegate_gate_handle(p.gate, &handle));
  OK(tidegate_partition_task_events(p.out, &events));
  CHECK(tidegate_task_events_read(events, 0, &number, &payload) == TIDEGATE_TIMED_OUT);
  tidegate_channel channel = {tidegate_node_address(p.producer, 0), "p", 1, NULL};
  OK(tidegate_add_channel(handle, &channel, &number));
  OK(tidegate_send_task_event(handle, (int64_t)number, (tidegate_bytes){"back", 4}));
  OK(tidegate_task_events_read(events, TIDEGATE_FOREVER, &number, &payload));
  CHECK(number == 1 && says(tidegate_kept_bytes(payload).data, tidegate_kept_bytes(payload).size, "back"));
  tidegate_kept_free(payload);

  const tidegate_item *item;
  int64_t records;
  OK(tidegate_write(p.out, 0, "first", 5, TIDEGATE_FOREVER));
  arrives(p, "first");
  OK(tidegate_subpartition_finish(p.out, 0, "lost"));
  CHECK(tidegate_gate_read(p.gate, TIDEGATE_FOREVER, &item) == TIDEGATE_PRODUCER_FAILED);
  OK(tidegate_resume_position(handle, 0, &records));
  channel.subpartition = 2;
  CHECK(records == 1 && tidegate_replace_channel(handle, 0, &channel, 0) == TIDEGATE_INVALID_STATE);
  OK(tidegate_replace_channel(handle, 0, &channel, records));
  OK(tidegate_wait_for_room(p.out, 2, TIDEGATE_FOREVER));
  OK(tidegate_write(p.out, 2, "second", 6, TIDEGATE_FOREVER));
  arrives(p, "second");

  char *json;
  expect_text(tidegate_handle_metrics(handle, &json), &json, "\"channels\":[");
  expect_text(tidegate_partition_metrics(p.out, &json), &json, "\"name\":\"p\"");
  expect_text(tidegate_node_metrics(p.producer, &json), &json, "\"partitions\":[");
  OK(tidegate_node_shutdown(p.producer));
  CHECK(tidegate_task_events_read(events, TIDEGATE_FOREVER, &number, &payload) == TIDEGATE_END);
  free_pair(p);
  tidegate_task_events_free(events);
  tidegate_handle_free(handle);
}

static void subscribers_fall_behind(tidegate_node *node) {
  tidegate_partition *out;
  tidegate_gate *failing, *skipping;
  tidegate_channel channel = {NULL, "feed", 0, "oldest"};
  static const char record[1000];
  OK(tidegate_partition_open(node, "feed", OPTIONS("shared=true", "pool_bytes=1000000"), &out));
  OK(tidegate_gate_open(node, &channel, 1, OPTIONS("when_behind=fail"), &failing));
  OK(tidegate_gate_open(node, &channel, 1, OPTIONS("when_behind=skip"), &skipping));
  OK(tidegate_write(out, 0, "first", 5, TIDEGATE_FOREVER));
  CHECK(next(failing)->count == 1 && next(skipping)->count == 1);
  for (int i = 0; i < 10000; i++) {
    OK(tidegate_write(out, 0, record, sizeof record, TIDEGATE_FOREVER));
  }
  OK(tidegate_flush(out));
  const tidegate_item *item;
  tidegate_code code;
  while ((code = tidegate_gate_read(failing, TIDEGATE_FOREVER, &item)) == TIDEGATE_OK) {
  }
  size_t count = 0;
  while ((item = next(skipping))->event.kind != TIDEGATE_GAP) {
    count += item->count;
  }
  CHECK(code == TIDEGATE_FELL_BEHIND && count + item->event.id == 10000);
  tidegate_gate_free(failing);
  tidegate_gate_free(skipping);
  tidegate_partition_free(out);
}

static void appends(tidegate_node *node) {
  tidegate_stored *stored;
  for (uint64_t run = 0; run < 3; run++) {
    tidegate_partition *out;
    uint64_t records, barrier;
    char *json;
    OK(tidegate_partition_open(node, "log", OPTIONS("store=folder", "store_append=true"), &out));
    OK(tidegate_partition_append_point(out, 0, &records, &barrier));
    CHECK(records == run && barrier == run);
    OK(tidegate_write(out, 0, "x", 1, TIDEGATE_FOREVER));
    OK(tidegate_emit(out, TIDEGATE_ALL, &(tidegate_event){.kind = TIDEGATE_BARRIER, .id = run + 1},
                     TIDEGATE_FOREVER));
    OK(tidegate_node_stored(node, "log", &stored));
    OK(tidegate_stored_sync(stored));
    OK(tidegate_stored_free_before_checkpoint(stored, run + 1));
    expect_text(tidegate_stored_metrics(stored, &json), &json, "\"log\"");
    OK(run < 2 ? tidegate_stored_close(stored) : tidegate_stored_delete(stored));
    tidegate_stored_free(stored);
    tidegate_partition_free(out);
  }
  CHECK(tidegate_node_stored(node, "log", &stored) == TIDEGATE_PARTITION_NOT_FOUND);
  CHECK(tidegate_node_serve(node, "folder") < 0);
}

static void nobody_comes(tidegate_node *node) {
  tidegate_partition *out;
  tidegate_finish *finish;
  OK(tidegate_partition_open(node, "unread", OPTIONS("consumer_timeout=0.01"), &out));
  OK(tidegate_partition_finish(out, NULL, &finish));
  CHECK(tidegate_finish_wait(finish, TIDEGATE_FOREVER) == TIDEGATE_UNREACHABLE);
  tidegate_finish_free(finish);

  tidegate_gate *gate;
  tidegate_handle *handle;
  const tidegate_item *item;
  OK(tidegate_gate_open(node, &(tidegate_channel){"unknown", "aborted", 0, NULL}, 1, NULL, &gate));
  OK(tidegate_partition_open(node, "aborted", NULL, &out));
  OK(tidegate_partition_finish(out, NULL, &finish));
  OK(tidegate_finish_abort(finish, "too late"));
  OK(tidegate_gate_handle(gate, &handle));
  OK(tidegate_locate(handle, 0, NULL));
  CHECK(tidegate_gate_read(gate, TIDEGATE_FOREVER, &item) == TIDEGATE_PRODUCER_FAILED);
  tidegate_handle_free(handle);
  tidegate_gate_free(gate);
}

int main(int argc, char **argv) {
  CHECK(argc > 1 && strchr(tidegate_version(), '.'));
  come_and_go(argv[1]);
  tidegate_node *node = listening(argv[1]);
  subscribers_fall_behind(node);
  appends(node);
  nobody_comes(node);
  OK(tidegate_node_shutdown_timeout(node, TIDEGATE_FOREVER));
  tidegate_node_free(node);
}
