#include "cli/line_editor.h"

#include <histedit.h>

#include <algorithm>
#include <clocale>
#include <cwchar>

#include "base/os.h"
#include "base/terminal.h"
#include "cli/console.h"

namespace plancha::cli {

class LineEditor::Keys {
 public:
  explicit Keys(std::vector<std::string> commands) : commands_(std::move(commands)) {
    HistEvent event;
    history(history_.get(), &event, H_SETSIZE, 1000);
    history(history_.get(), &event, H_SETUNIQUE, 1);
    el_set(editor(), EL_HIST, history, history_.get());
    el_set(editor(), EL_CLIENTDATA, this);
    el_set(editor(), EL_EDITOR, "emacs");
    el_set(editor(), EL_SIGNAL, 1);
    el_set(editor(), EL_PROMPT, +[](EditLine*) { return "> "; });
    el_set(editor(), EL_SETTY, "-d", "-isig", nullptr);  // Ctrl-C and Ctrl-Z come as keys
    bind<&Keys::enter>(L"enter", {"^J", "^M"});
    bind<&Keys::new_line>(L"new-line", {"\\e^J", "\\e^M"});
    bind<&Keys::paste>(L"paste", {"\\e[200~"});
    bind<&Keys::complete>(L"complete", {"^I"});
    bind<&Keys::drop>(L"drop", {"^C"});
    bind<&Keys::suspend>(L"suspend", {"^Z"});
    el_set(editor(), EL_BIND, "\\e[299~", "ed-newline", nullptr);
    el_set(editor(), EL_BIND, "^W", "ed-delete-prev-word", nullptr);
    el_set(editor(), EL_BIND, "\\e[3~", "ed-delete-next-char", nullptr);
    el_set(editor(), EL_BIND, "\\e[1;5C", "em-next-word", nullptr);
    el_set(editor(), EL_BIND, "\\e[1;5D", "ed-prev-word", nullptr);
  }

  std::optional<std::string> read() {
    for (;;) {
      int size = 0;
      dropped_ = false;
      take_terminal(true);
      const char* line = el_gets(editor(), &size);
      take_terminal(false);
      if (!line) return std::fputs("\n", stderr), std::nullopt;
      std::string text = line;
      if (text.ends_with('\n')) text.pop_back();
      if (HistEvent event; !text.empty()) history(history_.get(), &event, H_ENTER, text.c_str());
      if (!dropped_) return text;
      if (text.empty()) note("Ctrl-D or /exit leaves");
    }
  }

 private:
  EditLine* editor() const { return editor_.get(); }

  template <int (Keys::*action)()>
  void bind(const wchar_t* name, std::initializer_list<const char*> keys) {
    el_wset(
        editor(), EL_ADDFN, name, name, +[](EditLine* from, wint_t) {
          void* self = nullptr;
          el_get(from, EL_CLIENTDATA, &self);
          return static_cast<unsigned char>((static_cast<Keys*>(self)->*action)());
        });
    const std::string narrow(name, name + std::wcslen(name));
    for (const char* key : keys) el_set(editor(), EL_BIND, key, narrow.c_str(), nullptr);
  }

  // While we have it, the terminal puts marks around a paste.
  void take_terminal(bool take) const {
    el_set(editor(), EL_PREP_TERM, int(take));
    if (environment("TERM") != "dumb") std::fputs(take ? "\033[?2004h" : "\033[?2004l", stderr);
  }

  std::wstring_view typed() const { return {el_wline(editor())->buffer, el_wline(editor())->lastchar}; }

  // Of a terminal that does not mark pastes: nobody types this fast.
  static bool is_pasting() { return input_arrives(std::chrono::milliseconds(15)); }

  int insert(const std::wstring& text) const {
    el_winsertstr(editor(), text.c_str());
    return CC_REFRESH;
  }

  int new_line() { return insert(L"\n"); }

  // libedit's own ending moves the cursor below the text, so it is bound to a key that nobody presses.
  int finish() const {
    el_push(editor(), "\033[299~");
    return CC_NORM;
  }

  int enter() {
    const auto is_command = [&](const std::string& name) { return std::ranges::equal(name, typed()); };
    if (!typed().empty() && std::ranges::none_of(commands_, is_command) && is_pasting()) return new_line();
    if (!typed().ends_with(L'\\') || el_wline(editor())->cursor != el_wline(editor())->lastchar)
      return finish();
    el_deletestr(editor(), 1);
    return new_line();
  }

  int paste() {
    constexpr std::wstring_view kEnd = L"\033[201~";
    std::wstring text;
    for (wchar_t key = 0, before = 0; !text.ends_with(kEnd) && el_wgetc(editor(), &key) == 1;) {
      const bool ends_line = key == L'\r' || key == L'\n';
      if (!ends_line || !before || key == before) text += ends_line ? L'\n' : key;
      before = ends_line && (!before || key == before) ? key : 0;  // CR with LF is one ending
    }
    if (text.ends_with(kEnd)) text.resize(text.size() - kEnd.size());
    std::erase(text, L'\0');
    return insert(text);
  }

  int complete() {
    if (!typed().starts_with(L'/')) return insert(L"\t");
    std::vector<std::wstring> matches;
    for (const std::string& name : commands_)
      if (std::wstring wide(name.begin(), name.end()); wide.starts_with(typed())) matches.push_back(wide);
    if (matches.empty()) return insert(L"\t");
    el_cursor(editor(), int(typed().size()));
    return matches.size() == 1 ? insert(matches[0].substr(typed().size())) : CC_REFRESH_BEEP;
  }

  int drop() {
    dropped_ = true;
    return finish();
  }

  int suspend() {
    take_terminal(false);
    suspend_job();
    take_terminal(true);
    return CC_REDISPLAY;
  }

  std::vector<std::string> commands_;
  bool dropped_ = false;
  std::unique_ptr<History, void (*)(History*)> history_{history_init(), history_end};
  std::unique_ptr<EditLine, void (*)(EditLine*)> editor_{el_init("plancha", stdin, stderr, stderr), el_end};
};

LineEditor::LineEditor(std::vector<std::string> commands) {
  std::setlocale(LC_CTYPE, "C.UTF-8");  // or libedit drops what is not ASCII
  keys_ = std::make_unique<Keys>(std::move(commands));
}

LineEditor::~LineEditor() = default;

std::optional<std::string> LineEditor::read() { return keys_->read(); }

}  // namespace plancha::cli
