// A secret alone means TLS: such a node talks to one that asks for TLS, and not to one that turns it off.
#include "check.h"

#define SECRET "secret=a secret of some length"

static tidegate_code read_with(const char *encrypt) {
  pair p;
  OK(tidegate_node_start(OPTIONS("listen=tcp://127.0.0.1:0", SECRET), &p.producer));
  OK(tidegate_node_start(OPTIONS(SECRET, encrypt), &p.consumer));
  OK(tidegate_partition_open(p.producer, "p", NULL, &p.out));
  OK(tidegate_write(p.out, 0, "private", 7, TIDEGATE_FOREVER));
  tidegate_channel channel = {.address = tidegate_node_address(p.producer, 0), .partition = "p"};
  OK(tidegate_gate_open(p.consumer, &channel, 1, NULL, &p.gate));
  const tidegate_item *item;
  tidegate_code code = tidegate_gate_read(p.gate, TIDEGATE_FOREVER, &item);
  free_pair(p);
  return code;
}

int main(void) {
  OK(read_with(NULL));
  OK(read_with("encrypt=true"));
  CHECK(read_with("encrypt=false") == TIDEGATE_DENIED);
}
