// Tidegate moves records between the threads, processes and hosts of a streaming pipeline.
// This file is generated from the Rust source. docs/c.md has examples.
//
// Results. A call that can fail returns a tidegate_code. Unless that is TIDEGATE_OK, the call has set
// its pointer results to NULL, and tidegate_error_message says why.
//
// Pointers. An argument is read only during the call. Each pointer that a call gives out states how
// long it lasts. NULL is an invalid argument, except where a size or a count is 0, for options, and
// for the functions that free. A handle must be freed once, and not used afterwards.
//
// Threads. Each handle states which threads may use it. Handles may be freed in any order. After a
// fork they stay with the parent, and the child gets TIDEGATE_FORKED.
//
// Timeouts are in nanoseconds. 0 never waits, and TIDEGATE_FOREVER waits without a limit.

#ifndef TIDEGATE_H
#define TIDEGATE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// A timeout that never runs out. Any negative one means the same.
#define TIDEGATE_FOREVER -1

// In place of a channel's number: the item or the failure belongs to no single channel.
#define TIDEGATE_NO_CHANNEL -1

// Not an event: the item holds records.
#define TIDEGATE_RECORDS 0

// Divides the stream for checkpoint `id`, with a `timestamp` and up to 16 KiB of `payload`. Ids must rise.
#define TIDEGATE_BARRIER 1

// Checkpoint `id` is given up.
#define TIDEGATE_CANCEL_CHECKPOINT 2

// No record before `timestamp` follows.
#define TIDEGATE_WATERMARK 3

// The producer has nothing to say for now, and must not hold watermarks back.
#define TIDEGATE_IDLE 4

// The producer is no longer idle.
#define TIDEGATE_ACTIVE 5

// No more records follow, but barriers may.
#define TIDEGATE_END_OF_DATA 6

// The application's own event: up to 16 KiB of `payload`.
#define TIDEGATE_USER_EVENT 7

// The channel has finished. It cannot be emitted.
#define TIDEGATE_CHANNEL_END 8

// From an input: take the snapshot now, and emit the event downstream as a TIDEGATE_BARRIER.
#define TIDEGATE_SNAPSHOT 9

// From an input: checkpoint `id` is complete here. Store `payload` with the snapshot, to restore from.
#define TIDEGATE_COMPLETED 10

// From an input: checkpoint `id` will never complete. `payload` says why, in UTF-8.
#define TIDEGATE_ABORTED 11

// A subscriber with when_behind=skip has missed `id` records here. It cannot be emitted.
#define TIDEGATE_GAP 12

// The channel has lost its connection, and dials again.
#define TIDEGATE_RECONNECTING 13

// The channel has a producer again, and goes on with no gap and no repeat.
#define TIDEGATE_RECONNECTED 14

// From a stage: its timer is due.
#define TIDEGATE_TIMER 15

// A barrier's flag: every input must align it, whatever its mode, as for a savepoint.
#define TIDEGATE_ALIGNED 1

// In place of a number of records: the replacement of a channel may miss or repeat some.
#define TIDEGATE_ACCEPT_GAP -1

// In place of a subpartition's number: every subpartition.
#define TIDEGATE_ALL -1

// In place of a subpartition's number: each subpartition in turn.
#define TIDEGATE_ROUND_ROBIN -2

// What a call came to. Later versions may add failures, which are all negative.
typedef enum tidegate_code {
  // The call did its work.
  TIDEGATE_OK = 0,
  // Every channel has ended, and there is no more to read.
  TIDEGATE_END = 1,
  // The consumer made no room in time. Nothing of the record arrives, so write it again.
  TIDEGATE_BACKPRESSURE = 2,
  // Nothing happened in time. Nothing is lost, so call again.
  TIDEGATE_TIMED_OUT = 3,
  // A failure that has no code of its own.
  TIDEGATE_FAILED = -1,
  // An address has none of the known forms.
  TIDEGATE_INVALID_ADDRESS = -2,
  // An argument or an option is missing, unknown or out of range, or a name is taken.
  TIDEGATE_INVALID_ARGUMENT = -3,
  // The node cannot listen on an address.
  TIDEGATE_LISTEN = -4,
  // The memory budget cannot cover a minimum.
  TIDEGATE_BUDGET = -5,
  // A record or a payload is over its limit. Nothing was written.
  TIDEGATE_RECORD_TOO_LARGE = -6,
  // No node answered at the address, or no consumer came, before the deadline.
  TIDEGATE_UNREACHABLE = -7,
  // The secret, the certificate, the user or the protocol version was refused.
  TIDEGATE_DENIED = -8,
  // The partition did not appear before the deadline, or has no such subpartition.
  TIDEGATE_PARTITION_NOT_FOUND = -9,
  // The subpartition has, or had, another consumer.
  TIDEGATE_ALREADY_CONSUMED = -10,
  // The producer gave up. The message has its reason.
  TIDEGATE_PRODUCER_FAILED = -11,
  // The consumer left before the end.
  TIDEGATE_CANCELLED = -12,
  // The peer died, shut down, or fell silent.
  TIDEGATE_PEER_LOST = -13,
  // The peer broke the protocol.
  TIDEGATE_PROTOCOL = -14,
  // A stated limit, or one of the operating system's, was reached.
  TIDEGATE_LIMIT = -15,
  // The node has shut down.
  TIDEGATE_SHUTDOWN = -16,
  // The library has a bug. Free the handle.
  TIDEGATE_PANICKED = -17,
  // Stored checkpoint state is damaged, or does not fit.
  TIDEGATE_INVALID_STATE = -18,
  // The operating system refused something.
  TIDEGATE_OS = -19,
  // The handle was inherited through fork.
  TIDEGATE_FORKED = -20,
  // A stored or shared partition no longer holds the position, or never will.
  TIDEGATE_NO_SUCH_POSITION = -21,
  // A subscriber with when_behind=fail was so far behind that the writer took its room.
  TIDEGATE_FELL_BEHIND = -22,
  // A record could not be encoded or decoded.
  TIDEGATE_CODEC = -23,
} tidegate_code;

// The end of a partition, on its way to the consumers. One thread at a time may use it.
typedef struct tidegate_finish tidegate_finish;

// One consumer's input: any mix of local and remote channels, read fairly as one.
// One thread at a time may use it.
typedef struct tidegate_gate tidegate_gate;

// A gate, an input or a stage, for any number of threads at once. It may outlive them.
typedef struct tidegate_handle tidegate_handle;

// Turns a gate's barriers into checkpoints, and its watermarks into one clock.
// One thread at a time may use it.
typedef struct tidegate_input tidegate_input;

// A record or other bytes that outlive their item, gate and node. Any number of threads may use it at once.
typedef struct tidegate_kept tidegate_kept;

// One process's endpoint: its memory budget, its partitions and its connections.
// Any number of threads may use it at once.
typedef struct tidegate_node tidegate_node;

// One producer's output, with a subpartition for each consumer. One thread at a time may use it.
typedef struct tidegate_partition tidegate_partition;

// A stored partition that a node serves. Any number of threads may use it at once.
typedef struct tidegate_stored tidegate_stored;

// The task events of a partition. Any number of threads may use it at once.
typedef struct tidegate_task_events tidegate_task_events;

// A string that ends with a zero byte.
typedef const char *tidegate_text;

// One subpartition to read.
typedef struct tidegate_channel {
  // Where its node listens. NULL is the gate's own node, and "unknown" leaves it to tidegate_locate.
  tidegate_text address;
  tidegate_text partition;
  size_t subpartition;
  // NULL, or where to start in a stored or shared partition: "start", "oldest", "latest", "record:N",
  // "barrier:ID", "time:2026-12-31T09:00:00Z", or what tidegate_gate_position gave.
  tidegate_text position;
} tidegate_channel;

// Strings of the form "name=value", with NULL after the last. NULL itself means no options.
// Sizes are in bytes, times in seconds, switches "true" or "false", and lists have commas.
// An unknown name is refused.
typedef const tidegate_text *tidegate_options;

// A record, and its timestamp if it has one.
typedef struct tidegate_record {
  const void *data;
  size_t size;
  int64_t timestamp;
  bool has_timestamp;
} tidegate_record;

// Some bytes.
typedef struct tidegate_bytes {
  const void *data;
  size_t size;
} tidegate_bytes;

// What travels in order with the records. `kind` says which fields count, and the others are zero.
// Ignore a kind or a flag that you do not know.
typedef struct tidegate_event {
  uint32_t kind;
  uint32_t flags;
  uint64_t id;
  int64_t timestamp;
  struct tidegate_bytes payload;
} tidegate_event;

// A run of records from one channel, or an event. Later versions may add fields at the end.
typedef struct tidegate_item {
  // The channel's place in the list that the gate was opened with, or TIDEGATE_NO_CHANNEL.
  int64_t channel;
  // The records, where they were written or received. Each starts at the partition's alignment.
  const struct tidegate_record *records;
  // At least 1 if the event's kind is TIDEGATE_RECORDS, and otherwise 0.
  size_t count;
  struct tidegate_event event;
} tidegate_item;

// A partition for a stage to open, as tidegate_partition_open takes it.
typedef struct tidegate_output {
  const struct tidegate_node *node;
  tidegate_text name;
  tidegate_options options;
  // Where to put its handle. Free that with tidegate_partition_free.
  struct tidegate_partition **partition;
} tidegate_output;

// Where a record in flight waits: on `channel` of the input, to be read. If that is TIDEGATE_NO_CHANNEL, it
// waits in `output` of the stage, to be written to `subpartition`, which may be TIDEGATE_ALL.
typedef struct tidegate_place {
  int64_t channel;
  size_t output;
  int64_t subpartition;
} tidegate_place;

// A record in flight, or a user event.
typedef struct tidegate_in_flight {
  struct tidegate_record record;
  // The index of the state that holds it.
  size_t state;
  struct tidegate_place place;
  bool is_user_event;
} tidegate_in_flight;

// A new consumer of a record in flight, and where the record waits there.
typedef struct tidegate_owner {
  size_t consumer;
  struct tidegate_place place;
} tidegate_owner;

// Names the new consumers of `record` in `owners`, and returns how many it has named. That is usually one.
// `owners` has an entry for each consumer, and each starts with the record's old place.
typedef size_t (*tidegate_route)(void *context,
                                 const struct tidegate_in_flight *record,
                                 struct tidegate_owner *owners);

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Why this thread's last call that did not return TIDEGATE_OK ended so, in UTF-8. It is never NULL,
// and lasts until the thread's next such call.
const char *tidegate_error_message(void);

// The channel or subpartition that the same failure belongs to, or TIDEGATE_NO_CHANNEL.
int64_t tidegate_error_channel(void);

// Opens a gate over `count` channels. It does not wait: a read reports a channel that cannot be opened.
// Its options: name, wait (default or spin), request_timeout, backoff (the first and the longest pause),
//   reconnect, when_behind (wait, fail or skip), defer_acknowledgements.
enum tidegate_code tidegate_gate_open(const struct tidegate_node *node,
                                      const struct tidegate_channel *channels,
                                      size_t count,
                                      tidegate_options options,
                                      struct tidegate_gate **gate);

// Reads the next run of records or event. The item and all that it points to last until the next call
// on the gate, other than tidegate_gate_keep. Once every channel has ended, it gives TIDEGATE_END.
// A failure with a tidegate_error_channel ends that channel alone, and the next read goes on.
enum tidegate_code tidegate_gate_read(struct tidegate_gate *gate,
                                      int64_t timeout_ns,
                                      const struct tidegate_item **item);

// Keeps record `index` of the last item, in place. Once the channel's kept records hold their allowance
// of buffers it is a copy, so keeping never stalls a channel. A forked child gets its own copy.
enum tidegate_code tidegate_gate_keep(const struct tidegate_gate *gate,
                                      size_t index,
                                      struct tidegate_kept **kept);

// A descriptor for poll or epoll, which the caller closes and never reads. Whenever it is readable, read
// with a timeout of 0 until that gives TIDEGATE_TIMED_OUT, which arms it again.
enum tidegate_code tidegate_gate_fd(struct tidegate_gate *gate, int *fd);

// Stops reading `channel`, or goes on with it. A paused channel holds back only its own producer.
enum tidegate_code tidegate_gate_pause(struct tidegate_gate *gate, size_t channel, bool paused);

// Ends `channel` now. Its producer is told.
enum tidegate_code tidegate_gate_cancel(struct tidegate_gate *gate, size_t channel);

// With the option defer_acknowledgements, tells the producers of the ends that were read so far.
enum tidegate_code tidegate_gate_acknowledge(struct tidegate_gate *gate);

// Keeps about `size` bytes of `channel` in flight at most, or with SIZE_MAX as much as its buffers hold.
enum tidegate_code tidegate_gate_limit_in_flight(struct tidegate_gate *gate, size_t channel, size_t size);

// Where `channel` stands in its stored or shared partition, after the last item. The string lasts until the next
// call on the gate.
enum tidegate_code tidegate_gate_position(struct tidegate_gate *gate,
                                          size_t channel,
                                          const char **position);

// Cancels the channels that are still open, and frees the gate.
void tidegate_gate_free(struct tidegate_gate *gate);

// A handle of `gate`. It goes on to serve the input or the stage that is made of the gate.
enum tidegate_code tidegate_gate_handle(const struct tidegate_gate *gate, struct tidegate_handle **handle);

// A handle of `input`.
enum tidegate_code tidegate_input_handle(const struct tidegate_input *input, struct tidegate_handle **handle);

// Adds a channel, and gives its number.
enum tidegate_code tidegate_add_channel(const struct tidegate_handle *handle,
                                        const struct tidegate_channel *channel,
                                        size_t *number);

// Gives channel `number` a new producer, once a read has come to its failure. `after_records` says after
// how many of the channel's records that goes on, which must be its tidegate_resume_position. With
// TIDEGATE_ACCEPT_GAP it may start anywhere, and `channel` may have a position.
enum tidegate_code tidegate_replace_channel(const struct tidegate_handle *handle,
                                            size_t number,
                                            const struct tidegate_channel *channel,
                                            int64_t after_records);

// How many records a failed channel has delivered.
enum tidegate_code tidegate_resume_position(const struct tidegate_handle *handle,
                                            size_t channel,
                                            int64_t *records);

// Gives the address of a channel that was opened with "unknown". NULL is the gate's own node.
enum tidegate_code tidegate_locate(const struct tidegate_handle *handle,
                                   size_t channel,
                                   tidegate_text address);

// While set, reads wait for more channels when all have ended.
enum tidegate_code tidegate_keep_open(const struct tidegate_handle *handle, bool keep_open);

// Sends up to 16 KiB back to the producer of `channel`, or with TIDEGATE_NO_CHANNEL to all. It never waits,
// and gives TIDEGATE_BACKPRESSURE if 64 are still on their way.
enum tidegate_code tidegate_send_task_event(const struct tidegate_handle *handle,
                                            int64_t channel,
                                            struct tidegate_bytes payload);

// A snapshot of the gate, as JSON.
enum tidegate_code tidegate_handle_metrics(const struct tidegate_handle *handle, char **json);

// Frees it. The gate goes on.
void tidegate_handle_free(struct tidegate_handle *handle);

// Makes an input of `gate`, which is freed whatever the result. `restore` is NULL, or the payload of the
// TIDEGATE_COMPLETED to start from. Its options: mode (exactly_once, at_least_once or unaligned),
//   consumers, alignment_timeout, aligned_first, max_state_bytes, debloat, partial_restart.
enum tidegate_code tidegate_input_open(struct tidegate_gate *gate,
                                       tidegate_options options,
                                       const struct tidegate_bytes *restore,
                                       struct tidegate_input **input);

// As tidegate_gate_read. Barriers come as TIDEGATE_SNAPSHOT, and then TIDEGATE_COMPLETED or
// TIDEGATE_ABORTED. Watermarks and idleness are merged over all channels.
enum tidegate_code tidegate_input_read(struct tidegate_input *input,
                                       int64_t timeout_ns,
                                       const struct tidegate_item **item);

// As tidegate_gate_keep.
enum tidegate_code tidegate_input_keep(const struct tidegate_input *input,
                                       size_t index,
                                       struct tidegate_kept **kept);

// As tidegate_gate_fd. It also becomes readable when a checkpoint's time is up.
enum tidegate_code tidegate_input_fd(struct tidegate_input *input, int *fd);

// While held, reads give no records, but unaligned checkpoints go on.
enum tidegate_code tidegate_input_hold_records(struct tidegate_input *input, bool held);

// As tidegate_gate_pause. Checkpoints go on.
enum tidegate_code tidegate_input_pause(struct tidegate_input *input, size_t channel, bool paused);

// As tidegate_gate_cancel. For checkpoints and watermarks the channel counts as finished.
enum tidegate_code tidegate_input_cancel(struct tidegate_input *input, size_t channel);

// Lets checkpoints complete again after a TIDEGATE_GAP on `channel`. Their snapshots lack what it missed.
enum tidegate_code tidegate_input_accept_gap(struct tidegate_input *input, size_t channel);

// As tidegate_gate_acknowledge.
enum tidegate_code tidegate_input_acknowledge(struct tidegate_input *input);

// The last watermark that was reached on `channel`, or with TIDEGATE_NO_CHANNEL the merged one.
// It is INT64_MIN while there is none.
enum tidegate_code tidegate_input_watermark(struct tidegate_input *input,
                                            int64_t channel,
                                            int64_t *watermark);

// Cancels the channels that are still open, fails a stage's unfinished outputs, and frees the input.
void tidegate_input_free(struct tidegate_input *input);

// Starts a node. Its options are named after the methods of Rust's NodeBuilder:
//   listen (repeatable), name, memory_budget_bytes, max_window_bytes, max_record_bytes,
//   secret, encrypt, tls_name, insecure, allow_user (repeatable), serve_dialed_peers,
//   spill_threshold_bytes, spill_dir, huge_pages, observable, driver (auto, uring or poll),
//   caller_driven, io_threads, pin_io_threads (a list), connections, zero_copy_send, congestion_control,
//   liveness_timeout, handshake_timeout,
// and for mutual TLS the paths of three PEM files: chain_file, key_file and authorities_file.
// New connections use those files as they are renewed. A secret means TLS on TCP, unless encrypt is false.
enum tidegate_code tidegate_node_start(tidegate_options options, struct tidegate_node **node);

// Where the node's listener `index` listens, with the real port in place of port 0.
// NULL if there is no such listener. The string lasts until the node is freed.
const char *tidegate_node_address(const struct tidegate_node *node, size_t index);

// Serves the partitions that are stored in `folder`, until the node shuts down. One that is still being
// written or has no header is left out, and its consumers are told why. It fails if none can be served.
enum tidegate_code tidegate_node_serve(const struct tidegate_node *node, tidegate_text folder);

// Dials the node at `address`, which can then read this one's partitions without a listener here. It needs
// the option serve_dialed_peers, and gives the address that the peer must use in its gates.
enum tidegate_code tidegate_node_connect(const struct tidegate_node *node,
                                         tidegate_text address,
                                         char **own_address);

// A snapshot of the node, its partitions and its gates, as JSON.
enum tidegate_code tidegate_node_metrics(const struct tidegate_node *node, char **json);

// Waits until every partition has been consumed or has failed, and then shuts down either way.
enum tidegate_code tidegate_node_shutdown_timeout(const struct tidegate_node *node, int64_t timeout_ns);

// Fails whatever is still open on the node, which ends the waits of other threads.
// It blocks while the last messages leave: a second at most.
enum tidegate_code tidegate_node_shutdown(const struct tidegate_node *node);

// Shuts the node down, and frees it. What was opened on it must still be freed.
void tidegate_node_free(struct tidegate_node *node);

// Opens a partition that consumers find under `name`. It does not wait for any. Its options:
//   subpartitions, alignment, flush (seconds, every_record or manual), compression (lz4),
//   shared, pool_bytes, max_reserve_bytes, overdraft_bytes, key_groups, random_first_turn,
//   consumer_timeout, task_events,
//   store (a folder), and after it store_max_bytes, store_keep_bytes, store_keep_for,
//   store_segment_bytes, store_replace, store_append and store_append_after_barrier.
enum tidegate_code tidegate_partition_open(const struct tidegate_node *node,
                                           tidegate_text name,
                                           tidegate_options options,
                                           struct tidegate_partition **partition);

// The subpartition that owns `key`, as for an i64 in Rust and an int in Python.
enum tidegate_code tidegate_subpartition_of_int(const struct tidegate_partition *partition,
                                                int64_t key,
                                                int64_t *to);

// The subpartition that owns `key`, as for bytes in Rust and Python.
enum tidegate_code tidegate_subpartition_of_bytes(const struct tidegate_partition *partition,
                                                  struct tidegate_bytes key,
                                                  int64_t *to);

// The subpartition that owns `key`, which is UTF-8, as for a str in Rust and Python.
enum tidegate_code tidegate_subpartition_of_text(const struct tidegate_partition *partition,
                                                 tidegate_text key,
                                                 int64_t *to);

// A descriptor for poll or epoll, which the caller closes and never reads. It becomes readable when a
// write that got TIDEGATE_BACKPRESSURE may find room. Then call tidegate_partition_clear_fd, and after
// that try again all that was refused.
enum tidegate_code tidegate_partition_fd(struct tidegate_partition *partition, int *fd);

// Makes the partition's descriptor unreadable. The next write that finds no room arms it.
enum tidegate_code tidegate_partition_clear_fd(struct tidegate_partition *partition);

// Where this writer began in a subpartition of its stored partition: after so many `records`, and after the
// barrier `barrier_id`, which is 0 if there is none.
enum tidegate_code tidegate_partition_append_point(struct tidegate_partition *partition,
                                                   size_t subpartition,
                                                   uint64_t *records,
                                                   uint64_t *barrier_id);

// A snapshot, as JSON.
enum tidegate_code tidegate_partition_metrics(struct tidegate_partition *partition, char **json);

// Ends one channel after its last record, or with a `failure` fails it. It never waits, and TIDEGATE_ALL
// skips that channel from now on.
enum tidegate_code tidegate_subpartition_finish(struct tidegate_partition *partition,
                                                size_t subpartition,
                                                tidegate_text failure);

// Ends every channel after its last record, and frees the partition whatever the result. It never
// waits. With a `failure` the consumers get that reason in place of the end, and with NULL they do not.
enum tidegate_code tidegate_partition_finish(struct tidegate_partition *partition,
                                             tidegate_text failure,
                                             struct tidegate_finish **finish);

// Frees a partition that was not finished. Its consumers get TIDEGATE_PRODUCER_FAILED.
// The output of a stage stays with that.
void tidegate_partition_free(struct tidegate_partition *partition);

// Waits until every consumer has read the end or, for a stored partition, until it is durable.
enum tidegate_code tidegate_finish_wait(struct tidegate_finish *finish, int64_t timeout_ns);

// Stops waiting for the consumers that have not come, which get `reason` as the producer's failure.
// It frees `finish` whatever the result.
enum tidegate_code tidegate_finish_abort(struct tidegate_finish *finish, tidegate_text reason);

// Frees it. That withdraws nothing.
void tidegate_finish_free(struct tidegate_finish *finish);

// The kept record's bytes, which last until it is freed. NULL gives none.
struct tidegate_bytes tidegate_kept_bytes(const struct tidegate_kept *kept);

// Frees it, and so lets its buffer be used again.
void tidegate_kept_free(struct tidegate_kept *kept);

// As tidegate_input_open, for a stage: an input with `count` outputs, which the calls for inputs read and free.
// With `restore`, a stored output goes on after that checkpoint's barrier.
//
// The stage passes barriers on, and with `pass_time_on` also watermarks and idleness. A write to an output
// never waits, and leaves the last item valid. What finds no room is queued, and until that is sent reads give
// checkpoints but no records. TIDEGATE_END comes once the outputs are finished and read. They take no claims.
// One thread at a time may use the stage and its outputs.
enum tidegate_code tidegate_stage_open(struct tidegate_gate *gate,
                                       tidegate_options options,
                                       const struct tidegate_bytes *restore,
                                       const struct tidegate_output *outputs,
                                       size_t count,
                                       bool pass_time_on,
                                       struct tidegate_input **stage);

// Asks for one TIDEGATE_TIMER after `delay_ns`, in place of any earlier request. TIDEGATE_FOREVER takes that
// back. The timer waits while an output has no room, and comes early when the input's data ends.
// The last item stays valid.
enum tidegate_code tidegate_stage_set_timer(struct tidegate_input *stage, int64_t delay_ns);

// Deals the `count` states of one checkpoint out to so many `consumers`, by subpartition, so that stored
// producers can run on. `new_states` gets one for each, to free with tidegate_kept_free.
enum tidegate_code tidegate_rescale(const struct tidegate_bytes *states,
                                    size_t count,
                                    size_t consumers,
                                    struct tidegate_kept **new_states);

// As tidegate_rescale, but by record, for producers that restart with other subpartitions. `route` is called
// with `context` for each record in flight. `key_groups` is the job's fixed number of them, or 0 if the states
// know it or it is the default.
enum tidegate_code tidegate_redistribute(const struct tidegate_bytes *states,
                                         size_t count,
                                         size_t consumers,
                                         size_t key_groups,
                                         tidegate_route route,
                                         void *context,
                                         struct tidegate_kept **new_states);

// What `state` knows of its checkpoint and its channels, as JSON.
enum tidegate_code tidegate_describe_state(struct tidegate_bytes state, char **json);

// The hash code of a key, as for an i64 in Rust and an int in Python. That of a null key is 0. For a key of
// several fields, start with 0, and for each field multiply by 31 and add its code.
uint32_t tidegate_hash_int(int64_t key);

// As tidegate_hash_int, for bytes.
enum tidegate_code tidegate_hash_bytes(struct tidegate_bytes key, uint32_t *hash);

// As tidegate_hash_int, for UTF-8 text.
enum tidegate_code tidegate_hash_text(tidegate_text key, uint32_t *hash);

// The key group of a key with this `hash`, and which of so many `consumers` owns it. `key_groups` is their
// number, or 0 for the default.
enum tidegate_code tidegate_owner_of_hash(uint32_t hash,
                                          size_t consumers,
                                          size_t key_groups,
                                          size_t *group,
                                          size_t *owner);

// The stored partition that `node` writes or serves under `name`, or TIDEGATE_PARTITION_NOT_FOUND.
enum tidegate_code tidegate_node_stored(const struct tidegate_node *node,
                                        tidegate_text name,
                                        struct tidegate_stored **stored);

// Blocks until all that the writer had flushed is durable.
enum tidegate_code tidegate_stored_sync(const struct tidegate_stored *stored);

// Frees the files that checkpoint `id` does not need. Call it once that is complete.
enum tidegate_code tidegate_stored_free_before_checkpoint(const struct tidegate_stored *stored, uint64_t id);

// Stops serving it, and leaves its files. A writer or a consumer that has not ended fails.
enum tidegate_code tidegate_stored_close(const struct tidegate_stored *stored);

// As tidegate_stored_close, and removes its files.
enum tidegate_code tidegate_stored_delete(const struct tidegate_stored *stored);

// A snapshot, as JSON.
enum tidegate_code tidegate_stored_metrics(const struct tidegate_stored *stored, char **json);

// Frees the handle. The node goes on serving the partition.
void tidegate_stored_free(struct tidegate_stored *stored);

// The task events of a partition with the option task_events. Up to 1,024 wait to be read.
enum tidegate_code tidegate_partition_task_events(const struct tidegate_partition *partition,
                                                  struct tidegate_task_events **events);

// Reads the next one, and the subpartition whose consumer sent it. It gives TIDEGATE_LIMIT once where some were
// dropped, and TIDEGATE_END once the node has shut down, or the partition and its finish are freed
// and its consumers have left.
enum tidegate_code tidegate_task_events_read(const struct tidegate_task_events *events,
                                             int64_t timeout_ns,
                                             size_t *subpartition,
                                             struct tidegate_kept **payload);

// Frees it.
void tidegate_task_events_free(struct tidegate_task_events *events);

// Frees a string that a call has given through a `char **`, such as metrics. Leave its length as it is.
void tidegate_text_free(char *text);

// The library's version, such as "0.2.0". The string lasts for ever.
const char *tidegate_version(void);

// Copies one record to subpartition `to`, TIDEGATE_ALL or TIDEGATE_ROUND_ROBIN.
// With a timeout of 0, a record over the option max_reserve_bytes may never fit.
enum tidegate_code tidegate_write(struct tidegate_partition *partition,
                                  int64_t to,
                                  const void *data,
                                  size_t size,
                                  int64_t timeout_ns);

// Writes `count` records in order, each with its timestamp if it has one. The timeout is for each.
// `written` counts those that went, whatever the result.
enum tidegate_code tidegate_write_many(struct tidegate_partition *partition,
                                       int64_t to,
                                       const struct tidegate_record *records,
                                       size_t count,
                                       int64_t timeout_ns,
                                       size_t *written);

// Writes `count` parts as one record.
enum tidegate_code tidegate_write_gather(struct tidegate_partition *partition,
                                         int64_t to,
                                         const struct tidegate_bytes *parts,
                                         size_t count,
                                         int64_t timeout_ns);

// Claims `size` bytes of subpartition `to`, up to the option max_reserve_bytes, to fill in place.
// They hold old data. `data` lasts until the claim is committed or abandoned, or the partition is
// finished or freed, which abandons it. Meanwhile other calls that write are refused.
enum tidegate_code tidegate_claim(struct tidegate_partition *partition,
                                  int64_t to,
                                  size_t size,
                                  int64_t timeout_ns,
                                  void **data);

// Writes the claim's first `size` bytes as a record. If `size` is too large, the claim stays open.
enum tidegate_code tidegate_commit(struct tidegate_partition *partition, size_t size);

// Drops the partition's claim, if it has one. Nothing of it arrives.
enum tidegate_code tidegate_abandon(struct tidegate_partition *partition);

// Sends `event` to subpartition `to` or to TIDEGATE_ALL, after the records so far, and flushes.
enum tidegate_code tidegate_emit(struct tidegate_partition *partition,
                                 int64_t to,
                                 const struct tidegate_event *event,
                                 int64_t timeout_ns);

// Makes every record so far visible to its consumer. It never waits.
enum tidegate_code tidegate_flush(struct tidegate_partition *partition);

// Waits until `subpartition` takes the option overdraft_bytes of records without a wait.
enum tidegate_code tidegate_wait_for_room(struct tidegate_partition *partition,
                                          size_t subpartition,
                                          int64_t timeout_ns);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* TIDEGATE_H */
