import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.concurrent.atomic.AtomicLongArray;
import org.apache.flink.configuration.Configuration;

/**
 * Runs one case on Flink's network stack without pause, and measures it whenever it is asked to.
 *
 * <p>It prints "ready" once the exchange is open. Each line of input, "WARMUP SECONDS", is answered
 * with one JSON object. Between two of them the caller may stop the process, so that a warm JVM
 * takes turns with the other sides. The case is given by system properties:
 *
 * <pre>
 * test      throughput or latency
 * remote    true: two shuffle environments in this JVM, joined by TCP on loopback
 * size      bytes in a record, a multiple of 8
 * channels  subpartitions of the one partition
 * segment   bytes in a network buffer
 * buffers   network buffers in each environment
 * keystore  turns SSL on, with this file as the key and the trust store, and the password "compare"
 * cpus      "A,B" pins the writer and the reader
 * </pre>
 */
public final class FlinkExchangeBench {
    private static final int CHANNELS = Integer.getInteger("channels", 1);
    static final int DEFAULT_FLUSH_MILLIS = 100;
    /** Records in one call of a method of its own, which the JIT then compiles whole. */
    private static final int BATCH = 256;

    interface Body {
        void run() throws Exception;
    }

    private interface Test {
        /** The members of a JSON object. */
        String measure(double warmupSeconds, double seconds) throws Exception;
    }

    private static final class Throughput implements Test {
        /** Counters stand in the middle of an array, clear of the cache lines of other objects. */
        private static final int PAD = 16;

        private final AtomicLongArray received = new AtomicLongArray(2 * PAD);

        Throughput(Exchange exchange) {
            spawn(0, () -> {
                Words record = new Words();
                for (long next = 0; ; ) next = writeBatch(exchange, record, next);
            });
            spawn(1, () -> {
                Words record = new Words();
                long[] rounds = new long[CHANNELS + 2 * PAD];
                for (long total = BATCH; ; total += BATCH) {
                    readBatch(exchange, record, rounds);
                    received.lazySet(PAD, total);
                }
            });
        }

        /**
         * A sequence number is the round in its upper half and the channel in its lower, because
         * Flink's reader does not say which channel a record came from.
         */
        private static long writeBatch(Exchange exchange, Words record, long sequence) throws IOException {
            for (int i = 0; i < BATCH; i++) {
                record.sequence = sequence++;
                exchange.writer.emit(record);
                if ((int) sequence == CHANNELS) sequence += (1L << 32) - CHANNELS;
            }
            return sequence;
        }

        private static void readBatch(Exchange exchange, Words record, long[] rounds) throws Exception {
            for (int i = 0; i < BATCH; i++) {
                boolean more = exchange.reader.next(record);
                if (!more || (int) (record.sequence >>> 32) != (int) rounds[PAD + (int) record.sequence]++) {
                    throw new IOException("a record was lost or repeated");
                }
            }
        }

        @Override
        public String measure(double warmupSeconds, double seconds) throws InterruptedException {
            Thread.sleep((long) (warmupSeconds * 1e3));
            long first = received.get(PAD), start = System.nanoTime();
            Thread.sleep((long) (seconds * 1e3));
            long records = received.get(PAD) - first;
            double elapsed = (System.nanoTime() - start) / 1e9;
            return "\"seconds\":" + elapsed + ",\"records\":" + records + ",\"records_per_second\":" + records / elapsed
                    + ",\"bytes_per_second\":" + records / elapsed * Words.COUNT * 8;
        }
    }

    /** One record in flight, and both ends sleep in the reader. The asking thread sends. */
    private static final class Latency implements Test {
        private final Exchange ping, pong;
        private final Words record = new Words();
        private long sequence;

        Latency(Exchange ping, Exchange pong) throws Exception {
            this.ping = ping;
            this.pong = pong;
            spawn(0, () -> {
                Words echo = new Words();
                while (ping.reader.next(echo)) pong.writer.emit(echo);
            });
            pin(1);
        }

        private long roundTripNanos() throws Exception {
            long start = System.nanoTime();
            record.sequence = sequence;
            ping.writer.emit(record);
            if (!pong.reader.next(record) || record.sequence != sequence++) {
                throw new IOException("a record was lost or repeated");
            }
            return System.nanoTime() - start;
        }

        /** The round trips of so many seconds, shortest first. */
        private long[] run(double seconds) throws Exception {
            long[] nanos = new long[1 << 16];
            int count = 0;
            for (long end = System.nanoTime() + (long) (seconds * 1e9); System.nanoTime() < end; count++) {
                if (count == nanos.length) nanos = Arrays.copyOf(nanos, 2 * count);
                nanos[count] = roundTripNanos();
            }
            Arrays.sort(nanos, 0, count);
            return Arrays.copyOf(nanos, count);
        }

        @Override
        public String measure(double warmupSeconds, double seconds) throws Exception {
            run(warmupSeconds);
            long[] nanos = run(seconds);
            String[] keys = {"p50_ns", "p90_ns", "p99_ns", "p999_ns", "p9999_ns", "max_ns"};
            double[] quantiles = {0.5, 0.9, 0.99, 0.999, 0.9999, 1};
            StringBuilder json = new StringBuilder("\"seconds\":" + seconds + ",\"records\":" + nanos.length);
            for (int i = 0; i < keys.length; i++) {
                json.append(",\"" + keys[i] + "\":" + nanos[(int) Math.ceil(quantiles[i] * nanos.length) - 1]);
            }
            return json.toString();
        }
    }

    /** Any failure on any thread ends the process. */
    static void orHalt(Body body) {
        try {
            body.run();
        } catch (Throwable error) {
            error.printStackTrace();
            Runtime.getRuntime().halt(1);
        }
    }

    private static void spawn(int rank, Body body) {
        new Thread(() -> orHalt(() -> {
            pin(rank);
            body.run();
        })).start();
    }

    /** Java cannot set an affinity itself. */
    private static void pin(int rank) throws Exception {
        String cpus = System.getProperty("cpus");
        if (cpus == null) return;
        String thread = Files.readSymbolicLink(Path.of("/proc/thread-self")).getFileName().toString();
        Process taskset = new ProcessBuilder("taskset", "-pc", cpus.split(",")[rank], thread).start();
        if (taskset.waitFor() != 0) throw new IOException("taskset failed");
    }

    private static long peakResidentBytes() throws IOException {
        String line = Files.readAllLines(Path.of("/proc/self/status")).stream()
                .filter(text -> text.startsWith("VmHWM:"))
                .findFirst()
                .orElseThrow();
        return Long.parseLong(line.replaceAll("\\D", "")) * 1024;
    }

    /** The protocol and the cipher are those that rustls picks. */
    private static void useSsl(Configuration configuration, String keystore) {
        configuration.setString("security.ssl.internal.enabled", "true");
        configuration.setString("security.ssl.protocol", "TLSv1.3");
        configuration.setString("security.ssl.algorithms", "TLS_AES_256_GCM_SHA384");
        for (String store : new String[] {"keystore", "truststore"}) {
            configuration.setString("security.ssl.internal." + store, keystore);
            configuration.setString("security.ssl.internal." + store + "-password", "compare");
        }
        configuration.setString("security.ssl.internal.key-password", "compare");
    }

    private static void serve() throws Exception {
        Configuration configuration = new Configuration();
        configuration.setString("taskmanager.memory.segment-size", System.getProperty("segment"));
        long poolBytes = Long.getLong("segment") * Long.getLong("buffers");
        if (System.getProperty("keystore") != null) useSsl(configuration, System.getProperty("keystore"));
        boolean remote = Boolean.getBoolean("remote");
        Exchange.Node from = new Exchange.Node(configuration, poolBytes);
        Exchange.Node to = remote ? new Exchange.Node(configuration, poolBytes) : from;
        Test test = System.getProperty("test").equals("latency")
                ? new Latency(new Exchange(from, to, 1, 0), new Exchange(to, from, 1, 0))
                : new Throughput(new Exchange(from, to, CHANNELS, DEFAULT_FLUSH_MILLIS));
        System.out.println("ready");

        BufferedReader requests = new BufferedReader(new InputStreamReader(System.in));
        for (String line; (line = requests.readLine()) != null; ) {
            String[] times = line.split(" ");
            String result = test.measure(Double.parseDouble(times[0]), Double.parseDouble(times[1]));
            System.out.println("{" + result + ",\"memory_bytes\":" + peakResidentBytes()
                    + ",\"pool_bytes\":" + (remote ? 2 : 1) * poolBytes + "}");
        }
    }

    public static void main(String[] args) {
        orHalt(FlinkExchangeBench::serve);
        Runtime.getRuntime().halt(0);
    }
}
