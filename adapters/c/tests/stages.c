// A stage restarts from its checkpoint, and the states of another checkpoint go to new consumers.
#include "check.h"

static const tidegate_item *until(tidegate_input *input, uint32_t kind) {
  const tidegate_item *item;
  do {
    OK(tidegate_input_read(input, TIDEGATE_FOREVER, &item));
  } while (item->event.kind != kind);
  return item;
}

static tidegate_bytes next_state(tidegate_input *input) {
  tidegate_bytes state = until(input, TIDEGATE_COMPLETED)->event.payload;
  return (tidegate_bytes){memcpy(malloc(state.size), state.data, state.size), state.size};
}

static void barrier(tidegate_partition *out) {
  OK(tidegate_emit(out, TIDEGATE_ALL, &(tidegate_event){.kind = TIDEGATE_BARRIER, .id = 1},
                   TIDEGATE_FOREVER));
}

static void finish(tidegate_partition *out) {
  tidegate_finish *finish;
  OK(tidegate_partition_finish(out, NULL, &finish));
  tidegate_finish_free(finish);
}

static tidegate_input *open_stage(tidegate_node *node, const tidegate_bytes *state,
                                  tidegate_partition **out) {
  tidegate_gate *gate;
  tidegate_input *stage;
  tidegate_output output = {node, "out", OPTIONS("store=out"), out};
  OK(tidegate_gate_open(node, &(tidegate_channel){tidegate_node_address(node, 0), "in", 0, NULL}, 1, NULL,
                        &gate));
  OK(tidegate_stage_open(gate, NULL, state, &output, 1, true, &stage));
  return stage;
}

// The record is written from where the item has it.
static void pass_one_on(tidegate_input *stage, tidegate_partition *out) {
  const tidegate_item *item = until(stage, TIDEGATE_RECORDS);
  OK(tidegate_stage_set_timer(stage, 0));
  OK(tidegate_write(out, 0, item->records->data, item->records->size, 0));
  OK(tidegate_flush(out));
  until(stage, TIDEGATE_TIMER);
}

static void restarts(const char *address) {
  tidegate_node *node = listening(address);
  tidegate_partition *source, *out;
  OK(tidegate_partition_open(node, "in", OPTIONS("store=in"), &source));
  OK(tidegate_write(source, 0, "a", 1, TIDEGATE_FOREVER));
  tidegate_input *stage = open_stage(node, NULL, &out);
  pass_one_on(stage, out);
  barrier(source);
  tidegate_bytes state = next_state(stage);
  OK(tidegate_write(source, 0, "b", 1, TIDEGATE_FOREVER));
  pass_one_on(stage, out);
  REFUSED(tidegate_subpartition_finish(out, 0, NULL), "stage");
  tidegate_input_free(stage);
  REFUSED(tidegate_write(out, 0, "x", 1, 0), "freed");
  tidegate_partition_free(out);
  tidegate_stored *stored;
  OK(tidegate_node_stored(node, "out", &stored));
  OK(tidegate_stored_close(stored));
  tidegate_stored_free(stored);

  stage = open_stage(node, &state, &out);
  free((void *)state.data);
  pass_one_on(stage, out);
  finish(source);
  const tidegate_item *item;
  tidegate_code code;
  while ((code = tidegate_input_read(stage, TIDEGATE_FOREVER, &item)) != TIDEGATE_END) {
    CHECK(code == TIDEGATE_OK && item->count == 0);
  }
  tidegate_partition_free(out);
  tidegate_input_free(stage);

  tidegate_gate *sink;
  OK(tidegate_gate_open(node, &(tidegate_channel){.partition = "out"}, 1, NULL, &sink));
  CHECK((item = next(sink))->count == 1 && says(item->records->data, 1, "a"));
  CHECK(next(sink)->event.kind == TIDEGATE_BARRIER);
  while ((item = next(sink))->count == 0) {
  }
  CHECK(item->count == 1 && says(item->records->data, 1, "b"));
  tidegate_gate_free(sink);
  tidegate_node_free(node);
}

static size_t route(void *calls, const tidegate_in_flight *in_flight, tidegate_owner *owners) {
  size_t group;
  ++*(int *)calls;
  OK(tidegate_owner_of_hash(tidegate_hash_int(*(const int *)in_flight->record.data), 3, 0, &group,
                            &owners->consumer));
  return 1;
}

static void rescales(const char *address) {
  pair p = open_pair(address, NULL);
  tidegate_input *input;
  OK(tidegate_input_open(p.gate, OPTIONS("mode=unaligned", "consumers=1"), NULL, &input));
  p.gate = NULL;
  REFUSED(tidegate_stage_set_timer(input, 0), "not a stage");
  OK(tidegate_input_hold_records(input, true));
  for (int key = 0; key < 30; key++) {
    OK(tidegate_write(p.out, 0, &key, sizeof key, TIDEGATE_FOREVER));
  }
  barrier(p.out);
  tidegate_bytes state = next_state(input);
  tidegate_input_free(input);

  tidegate_kept *states[3];
  char *json;
  OK(tidegate_rescale(&state, 1, 1, states));
  OK(tidegate_describe_state(tidegate_kept_bytes(states[0]), &json));
  CHECK(strstr(json, "\"records\":30"));
  tidegate_text_free(json);
  tidegate_kept_free(states[0]);

  int calls = 0, restored = 0;
  OK(tidegate_redistribute(&state, 1, 3, 0, route, &calls, states));
  free((void *)state.data);
  tidegate_partition *again;
  OK(tidegate_partition_open(p.consumer, "again", OPTIONS("subpartitions=3"), &again));
  for (size_t owner = 0; owner < 3; owner++) {
    tidegate_gate *gate;
    state = tidegate_kept_bytes(states[owner]);
    OK(tidegate_subpartition_finish(again, owner, NULL));
    OK(tidegate_gate_open(p.consumer, &(tidegate_channel){NULL, "again", owner, NULL}, 1, NULL, &gate));
    OK(tidegate_input_open(gate, OPTIONS("consumers=3"), &state, &input));
    const tidegate_item *item;
    while (tidegate_input_read(input, TIDEGATE_FOREVER, &item) == TIDEGATE_OK) {
      for (size_t i = 0; i < item->count; i++, restored++) {
        int64_t to;
        OK(tidegate_subpartition_of_int(again, *(const int *)item->records[i].data, &to));
        CHECK(to == (int64_t)owner);
      }
    }
    tidegate_input_free(input);
    tidegate_kept_free(states[owner]);
  }
  CHECK(calls == 30 && restored == 30);
  tidegate_partition_free(again);
  free_pair(p);
}

int main(int argc, char **argv) {
  CHECK(argc > 1);
  restarts(argv[1]);
  rescales(argv[1]);
}
