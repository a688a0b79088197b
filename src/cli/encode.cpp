#include <algorithm>

#include "base/error.h"
#include "base/os.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/input.h"

// Texts are read, run and written a batch at a time, so memory does not grow with the file.
namespace plancha::cli {
namespace {

constexpr size_t kBatchTexts = 2048, kBatchBytes = 8 << 20, kBatchImages = 64;

// The output takes the place of the file at its path, which must not be one that the command reads.
void check_output(const Arguments& arguments) {
  namespace fs = std::filesystem;
  std::error_code absent;
  const fs::path output = arguments.output;
  if (output == "-" || !fs::is_regular_file(output, absent)) return;
  const auto refuse_if = [&](bool same, std::string_view what) {
    if (same) fail(ErrorKind::kInvalidArgument, "--output {} would replace {}", arguments.output, what);
  };
  refuse_if(fs::equivalent(arguments.input, output, absent) || fs::equivalent("/dev/stdin", output, absent),
            "the input");
  for (const std::string& image : arguments.images)
    refuse_if(fs::equivalent(image, output, absent), "an image");
  const fs::path kind = output.extension();
  refuse_if(kind == ".gguf" || kind == ".safetensors", "a model's weights");
  if (kind == ".npy" || kind == ".jsonl") return;  // no model has these, so results may lie beside one
  const fs::path model = fs::canonical(pull(arguments.model, {.progress = show_transfer}));
  refuse_if(
      fs::equivalent(model, output, absent) ||
          std::ranges::mismatch(model, fs::canonical(output.has_parent_path() ? output.parent_path() : "."))
                  .in1 == model.end(),
      "one of the model's files");
  for (const fs::directory_entry& file : fs::directory_iterator(model, absent))  // the Hub's cache has links
    refuse_if(fs::equivalent(file, output, absent), "one of the model's files");
}

// The arguments, or a file's lines that are not blank, less any spaces at their ends. Then the images' names.
class Texts {
 public:
  explicit Texts(const Arguments& arguments) : given_(arguments.texts), images_(arguments.images) {
    const int sources = int(!given_.empty()) + int(!arguments.input.empty());
    if (sources > 1 || (sources == 0 && images_.empty()))
      fail(ErrorKind::kInvalidArgument,
           "give texts as arguments, or --file with one a line, or - for standard input");
    if (!arguments.input.empty() || given_ == std::vector<std::string>{"-"}) {
      file_.emplace(given_.empty() ? arguments.input : "-");
      given_.clear();
    }
    check_output(arguments);
  }

  std::vector<std::string> next_batch() {
    std::vector<std::string> batch = std::exchange(given_, {});
    lines_.clear();
    before_ = file_ ? file_->bytes_read() : 0;
    for (size_t bytes = 0; file_ && batch.size() < kBatchTexts && bytes < kBatchBytes;) {
      std::optional<std::string> line = file_->line();
      if (!line) break;
      line->erase(line->find_last_not_of(" \t\n") + 1);
      if (line->empty()) continue;
      bytes += batch.emplace_back(std::move(*line)).size();
      lines_.push_back(file_->lines_read());
    }
    if (!batch.empty()) return batch;
    file_.reset();
    are_images_ = true;
    batch.assign(images_.begin(), images_.begin() + ptrdiff_t(std::min(images_.size(), kBatchImages)));
    images_ = images_.subspan(batch.size());
    return batch;
  }

  /// Whether the batch names images.
  bool are_images() const { return are_images_; }

  /// Where in the file each text of the batch is, from 1. Empty for arguments.
  const std::vector<int64_t>& lines() const { return lines_; }

  /// Shows a batch's progress as the file's.
  void show(const Progress& batch) const {
    if (!file_) return show_progress(batch);
    const int64_t within = (file_->bytes_read() - before_) * batch.done / std::max<int64_t>(batch.total, 1);
    show_progress({file_->name(), before_ + within, file_->size()});
  }

 private:
  std::vector<std::string> given_;
  std::span<const std::string> images_;
  bool are_images_ = false;
  std::optional<TextFile> file_;
  std::vector<int64_t> lines_;
  int64_t before_ = 0;  // bytes read before this batch
};

// JSON Lines on standard output or in a file, or a float32 matrix in a .npy file.
class Results {
 public:
  explicit Results(const std::string& path) : matrix_(path.ends_with(".npy")) {
    if (path.empty() || path == "-") return;
    // The finished file takes the path's place, which must not happen to a link, a pipe or /dev/null.
    const auto existing = std::filesystem::symlink_status(path);
    if (exists(existing) && !is_regular_file(existing))
      fail(ErrorKind::kInvalidArgument, "--output {} is not a regular file: redirect standard output instead",
           path);
    file_.emplace(path);
    interrupts_.emplace();  // so that the partial file is removed
    if (matrix_) file_->write(npy_header());
  }

  bool is_matrix() const { return matrix_; }
  void write(std::string_view lines) { file_ ? file_->write(lines) : write_result(lines); }
  void write(const Matrix& values) {
    file_->write(std::as_bytes(std::span(values.values)));
    rows_ += values.rows;
    columns_ = values.columns;
  }
  void finish() {
    if (InterruptScope::interrupted()) fail(ErrorKind::kCancelled, "interrupted");
    if (matrix_) file_->rewrite_start(npy_header());
    if (file_) file_->commit();
  }

 private:
  // Version 1.0, padded to 128 bytes so that the final shape fits in the same place.
  std::string npy_header() const {
    const std::string layout =
        formatted("{{'descr': '<f4', 'fortran_order': False, 'shape': ({}, {})}}", rows_, columns_);
    return std::string("\x93NUMPY\x01\x00\x76\x00", 10) + formatted("{:117}\n", layout);
  }

  bool matrix_;
  std::optional<AtomicFile> file_;
  std::optional<InterruptScope> interrupts_;
  int64_t rows_ = 0, columns_ = 0;
};

struct Job {
  std::function<Encoded(const std::vector<std::string>&, const ProgressCallback&)> run;
  std::function<void(const Matrix& values, int64_t row, Json& result)> describe;
};

void run_job(const Arguments& arguments, Texts& texts, const Job& job) {
  Results results(arguments.output);
  if (results.is_matrix() && arguments.top > 0)
    fail(ErrorKind::kInvalidArgument, "--top gives JSON Lines, not .npy");
  const auto start = std::chrono::steady_clock::now();
  std::multimap<float, std::string, std::greater<>> best;
  int64_t count = 0, tokens = 0, skipped = 0;
  for (std::vector<std::string> batch; !(batch = texts.next_batch()).empty(); count += std::ssize(batch)) {
    const Encoded encoded = job.run(batch, [&](const Progress& progress) { texts.show(progress); });
    tokens += encoded.tokens;
    if (!texts.lines().empty()) skipped = texts.lines().back() - count - std::ssize(batch);
    std::string lines;
    for (int64_t i = 0; i < std::ssize(batch) && !results.is_matrix(); ++i) {
      Json result = {{"index", count + i}};
      if (!texts.lines().empty()) result["line"] = texts.lines()[i];
      result[texts.are_images() ? "image" : "text"] = batch[i];
      job.describe(encoded.values, i, result);
      if (arguments.top == 0) {
        lines += json_line(result);
      } else {
        best.emplace(encoded.values.row(i).back(), json_line(result));
        if (std::ssize(best) > arguments.top) best.erase(std::prev(best.end()));
      }
    }
    results.is_matrix() ? results.write(encoded.values) : results.write(lines);
    texts.show({"", 1, 1});
  }
  if (count == 0) fail(ErrorKind::kInvalidArgument, "the input has no text");
  for (const auto& [score, line] : best) results.write(line);
  results.finish();
  if (results.is_matrix() && skipped > 0)
    note(
        formatted("warning: {} blank line{} no row in {}, so its rows do not match the lines' numbers; JSON "
                  "Lines give each result's line",
                  skipped, skipped == 1 ? " has" : "s have", arguments.output));
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  note(formatted("{} {}{} of {} tokens in {:.2f} s", count, arguments.images.empty() ? "text" : "input",
                 count == 1 ? "" : "s", tokens, time.count()));
}

void find_entities(const Arguments& arguments, Texts& texts, const Classifier& classifier) {
  if (arguments.output.ends_with(".npy"))
    fail(ErrorKind::kInvalidArgument, "entities are JSON Lines, not .npy");
  Tagged tagged;
  const auto run = [&](const std::vector<std::string>& batch, const ProgressCallback& progress) {
    tagged = classifier.entities(batch, progress);
    return Encoded{.tokens = tagged.tokens};
  };
  const auto describe = [&](const Matrix&, int64_t index, Json& result) {
    Json& entities = result["entities"] = Json::array();
    for (const Entity& it : tagged.entities[index])
      entities.push_back({{"entity_group", it.entity_group},
                          {"score", it.score},
                          {"word", it.word},
                          {"start", it.start},
                          {"end", it.end}});
  };
  run_job(arguments, texts, {run, describe});
}

}  // namespace

void run_embed(const Arguments& arguments) {
  Texts texts(arguments);
  const Embedder embedder(arguments.model, arguments.load);
  note_device(embedder.model());
  const auto run = [&](const std::vector<std::string>& batch, const ProgressCallback& progress) {
    EncodeOptions options = arguments.encode;
    options.progress = progress;
    if (!texts.are_images()) return embedder.encode(batch, options);
    std::vector<Image> images;
    for (const std::string& path : batch) images.push_back(image_argument(path));
    return embedder.encode(images, options);
  };
  run_job(arguments, texts, {run, [](const Matrix& values, int64_t row, Json& result) {
                               result["embedding"] = values.row(row);
                             }});
}

void run_classify(const Arguments& arguments) {
  Texts texts(arguments);
  const Classifier classifier(arguments.model, arguments.load);
  note_device(classifier.model());
  if (classifier.model().info().task == Task::kTokenClassification)
    return find_entities(arguments, texts, classifier);
  const std::vector<std::string>& labels = classifier.model().info().labels;
  const auto run = [&](const std::vector<std::string>& batch, const ProgressCallback& progress) {
    return classifier.classify(batch, progress);
  };
  const auto describe = [&](const Matrix& values, int64_t index, Json& result) {
    const std::span<const float> row = values.row(index);
    const auto best = std::ranges::max_element(row);
    result["label"] = labels.at(best - row.begin());
    result["score"] = *best;
    for (size_t i = 0; i < row.size(); ++i) result["scores"][labels.at(i)] = row[i];
  };
  run_job(arguments, texts, {run, describe});
}

void run_rerank(const Arguments& arguments) {
  Texts texts(arguments);
  const std::string query = text_argument(*arguments.text);
  const Reranker reranker(arguments.model, arguments.load);
  note_device(reranker.model());
  const auto run = [&](const std::vector<std::string>& batch, const ProgressCallback& progress) {
    std::vector<TextPair> pairs;
    for (const std::string& text : batch) pairs.push_back({query, text});
    return reranker.predict(pairs, progress,
                            {.prompt_name = arguments.encode.prompt_name, .prompt = arguments.encode.prompt});
  };
  const auto describe = [](const Matrix& values, int64_t index, Json& result) {
    const std::span<const float> row = values.row(index);
    row.size() == 1 ? result["score"] = row[0] : result["scores"] = row;
  };
  run_job(arguments, texts, {run, describe});
}

}  // namespace plancha::cli
