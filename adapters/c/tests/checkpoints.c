// A barrier overtakes a record, which comes back from the checkpoint's state.
#include "check.h"

static const tidegate_item *next_of(tidegate_input *input) {
  const tidegate_item *item;
  OK(tidegate_input_read(input, TIDEGATE_FOREVER, &item));
  return item;
}

int main(int argc, char **argv) {
  CHECK(argc > 1);
  tidegate_options unaligned = OPTIONS("mode=unaligned", "consumers=1");
  tidegate_input *input;
  pair p = open_pair(argv[1], NULL);
  OK(tidegate_input_open(p.gate, unaligned, NULL, &input));
  p.gate = NULL;
  OK(tidegate_input_hold_records(input, true));
  OK(tidegate_write(p.out, 0, "queued", 6, TIDEGATE_FOREVER));
  OK(tidegate_emit(p.out, TIDEGATE_ALL, &(tidegate_event){.kind = TIDEGATE_BARRIER, .id = 5},
                   TIDEGATE_FOREVER));

  const tidegate_item *item = next_of(input);
  CHECK(item->event.kind == TIDEGATE_SNAPSHOT && item->event.id == 5 && item->channel == TIDEGATE_NO_CHANNEL);
  item = next_of(input);
  CHECK(item->event.kind == TIDEGATE_COMPLETED && item->event.id == 5);
  size_t size = item->event.payload.size;
  void *state = memcpy(malloc(size), item->event.payload.data, size);
  tidegate_input_free(input);
  free_pair(p);

  p = open_pair(argv[1], NULL);
  CHECK(tidegate_input_open(p.gate, unaligned, &(tidegate_bytes){state, size - 1}, &input) ==
        TIDEGATE_INVALID_STATE);
  p.gate = NULL;
  free_pair(p);

  p = open_pair(argv[1], NULL);
  OK(tidegate_input_open(p.gate, unaligned, &(tidegate_bytes){state, size}, &input));
  p.gate = NULL;
  free(state);
  CHECK(next_of(input)->count == 1);
  tidegate_kept *kept;
  OK(tidegate_input_keep(input, 0, &kept));
  tidegate_input_free(input);
  CHECK(says(tidegate_kept_bytes(kept).data, tidegate_kept_bytes(kept).size, "queued"));
  tidegate_kept_free(kept);
  free_pair(p);
}
