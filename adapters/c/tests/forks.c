// A forked child keeps a kept record's bytes, after its parent has freed the record and read on.
#include "check.h"
#include <sys/wait.h>

int main(int argc, char **argv) {
  CHECK(argc > 1);
  pair p = open_pair(argv[1], OPTIONS("pool_bytes=1048576"));
  OK(tidegate_write(p.out, 0, "kept", 4, TIDEGATE_FOREVER));
  arrives(p, "kept");
  tidegate_kept *kept;
  OK(tidegate_gate_keep(p.gate, 0, &kept));

  int overwritten[2];
  CHECK(pipe(overwritten) == 0);
  pid_t child = fork();
  CHECK(child >= 0);
  if (child == 0) {
    char byte;
    close(overwritten[1]);
    CHECK(read(overwritten[0], &byte, 1) == 0);
    tidegate_bytes bytes = tidegate_kept_bytes(kept);
    _exit(says(bytes.data, bytes.size, "kept") ? 0 : 1);
  }

  tidegate_kept_free(kept);
  static char filler[8000];
  memset(filler, 'x', sizeof filler - 1);
  for (int i = 0; i < 500; i++) {
    OK(tidegate_write(p.out, 0, filler, sizeof filler - 1, TIDEGATE_FOREVER));
    arrives(p, filler);
  }
  close(overwritten[1]);
  int status;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
  free_pair(p);
}
