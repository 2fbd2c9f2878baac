import java.io.IOException;
import java.util.stream.LongStream;
import org.apache.flink.core.io.IOReadableWritable;
import org.apache.flink.core.memory.DataInputView;
import org.apache.flink.core.memory.DataOutputView;
import org.apache.flink.core.memory.MemoryUtils;
import sun.misc.Unsafe;

/**
 * The work that every side does: word i of record s holds s + i, and the reader checks the first
 * word and the sum of all words. Flink's API copies each record in and out as bytes.
 */
final class Words implements IOReadableWritable {
    /** A constant, so that the JIT compiles the loops for this size. */
    static final int COUNT = Integer.getInteger("size") / 8;

    private static final Unsafe UNSAFE = MemoryUtils.UNSAFE;
    private static final long BYTES = Unsafe.ARRAY_BYTE_BASE_OFFSET;
    private static final long LONGS = Unsafe.ARRAY_LONG_BASE_OFFSET;
    private static final long[] INDEXES = LongStream.range(1, COUNT).toArray();

    /** The JIT vectorises loops over a long[] but not over a byte[]: from here on, that is worth a copy. */
    private static final boolean WIDE = COUNT >= 64;

    long sequence;
    private final byte[] rest = new byte[(COUNT - 1) * 8];
    private final long[] restAsWords = new long[COUNT - 1];

    @Override
    public void write(DataOutputView out) throws IOException {
        long first = sequence;
        out.writeLong(first);
        if (COUNT == 1) return;
        if (WIDE) {
            long[] words = restAsWords;
            for (int i = 0; i < COUNT - 1; i++) words[i] = first + INDEXES[i];
            UNSAFE.copyMemory(words, LONGS, rest, BYTES, rest.length);
        } else {
            for (int i = 0; i < COUNT - 1; i++) UNSAFE.putLong(rest, BYTES + 8L * i, first + i + 1);
        }
        out.write(rest);
    }

    @Override
    public void read(DataInputView in) throws IOException {
        long first = sequence = in.readLong();
        if (COUNT == 1) return;
        in.readFully(rest);
        // Four sums, because the JIT makes a single one a chain of dependent additions.
        long a = first, b = 0, c = 0, d = 0;
        int i = 0;
        for (; i + 4 <= COUNT - 1; i += 4) {
            a += word(i);
            b += word(i + 1);
            c += word(i + 2);
            d += word(i + 3);
        }
        for (; i < COUNT - 1; i++) a += word(i);
        if (a + b + c + d != COUNT * first + COUNT * (COUNT - 1L) / 2) {
            throw new IOException("record " + first + " is damaged");
        }
    }

    private long word(int index) {
        return UNSAFE.getLong(rest, BYTES + 8L * index);
    }
}
