// java -cp jna.jar Generate.java MODEL PROMPT: streams a continuation through the C API, with JNA.
import com.sun.jna.Library;
import com.sun.jna.Native;
import com.sun.jna.Pointer;
import com.sun.jna.ptr.PointerByReference;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import java.util.Map;

public class Generate {
  // size_t is a long on 64-bit systems.
  interface Plancha extends Library {
    int LLM = 0;

    String plancha_last_error();
    int plancha_load(int kind, String name, String options, Pointer callback, Pointer user,
                     PointerByReference model);
    int plancha_generate(Pointer model, String[] texts, long[] sizes, long count, String options,
                         PointerByReference stream);
    int plancha_stream_next(Pointer stream, int milliseconds, PointerByReference result);
    int plancha_stream_done(Pointer stream);
    String plancha_result_text(Pointer result, long index, Pointer size);
    void plancha_result_free(Pointer result);
    void plancha_stream_free(Pointer stream);
    void plancha_model_free(Pointer model);
  }

  static final Plancha api =
      Native.load("plancha", Plancha.class, Map.of(Library.OPTION_STRING_ENCODING, "UTF-8"));

  static void check(int status) {
    if (status != 0) throw new RuntimeException(api.plancha_last_error());
  }

  public static void main(String[] arguments) {
    var out = new PrintStream(System.out, true, StandardCharsets.UTF_8);
    var model = new PointerByReference();
    var stream = new PointerByReference();
    var piece = new PointerByReference();
    try {
      check(api.plancha_load(Plancha.LLM, arguments[0], null, null, null, model));
      String options = "{\"max_new_tokens\": 20, \"temperature\": 0}";
      check(api.plancha_generate(model.getValue(), new String[] {arguments[1]}, null, 1, options, stream));
      while (api.plancha_stream_done(stream.getValue()) == 0) {
        check(api.plancha_stream_next(stream.getValue(), 1000, piece));
        if (piece.getValue() != null) out.print(api.plancha_result_text(piece.getValue(), 0, null));
        api.plancha_result_free(piece.getValue());
      }
    } finally {
      api.plancha_stream_free(stream.getValue());
      api.plancha_model_free(model.getValue());
    }
  }
}
