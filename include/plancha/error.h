#pragma once

#include <stdexcept>
#include <string>

namespace plancha {

enum class ErrorKind {
  kInvalidArgument,  // the caller's input: an option, a prompt, an id
  kNotFound,         // a model, file or device that is not there
  kBadFile,          // a damaged or self-contradicting file
  kUnsupported,      // valid, but not implemented
  kIo,               // the disk or the network
  kOutOfMemory,
  kDevice,  // a driver error, a lost device or non-finite results
  kBusy,    // a queue is full
  kCancelled,
};

/// The one exception that Plancha throws. Its message is one line that names the cause.
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  ErrorKind kind() const { return kind_; }

 private:
  ErrorKind kind_;
};

}  // namespace plancha
