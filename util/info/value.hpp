// A tree of facts that prints as an outline or as JSON, so that the two always say the same.
#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <utility>
#include <vector>

namespace weft::tool {

class Value {
 public:
  /// Unknown: null in JSON, and left out of an outline.
  Value() = default;
  Value(std::string text) : type_(Type::kText), text_(std::move(text)) {}
  Value(const char* text) : Value(std::string(text)) {}
  Value(bool truth) : type_(Type::kLiteral), text_(truth ? "true" : "false") {}
  Value(std::integral auto number) : type_(Type::kLiteral), text_(std::to_string(number)) {}

  static Value list(std::vector<Value> items);
  static Value record(std::initializer_list<std::pair<const char*, Value>> fields);

  std::string json() const;
  /// Of a record. Its first field is the heading.
  std::string outline() const;

 private:
  enum class Type : uint8_t { kUnknown, kLiteral, kText, kList, kRecord };

  std::string on_one_line() const;

  Type type_ = Type::kUnknown;
  const char* name_ = nullptr;  // Within a record.
  std::string text_;
  std::vector<Value> parts_;
};

/// With a question mark for each character that would steer a terminal.
std::string printable(std::string text);

}  // namespace weft::tool
