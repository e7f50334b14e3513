#include "value.hpp"

#include <algorithm>
#include <cctype>
#include <span>
#include <string_view>

#include "base/text.hpp"

namespace weft::tool {
namespace {

/// The length of the UTF-8 character that starts `text`, or zero if none does (RFC 3629).
size_t character_length(std::string_view text) {
  const auto byte = [&](size_t i) { return i < text.size() ? static_cast<uint8_t>(text[i]) : 0; };
  const int first = byte(0);
  if (first < 0x80) return 1;
  if (first < 0xc2 || first > 0xf4) return 0;
  const size_t length = first < 0xe0 ? 2 : first < 0xf0 ? 3 : 4;
  int least = first == 0xe0 ? 0xa0 : first == 0xf0 ? 0x90 : 0x80;
  int most = first == 0xed ? 0x9f : first == 0xf4 ? 0x8f : 0xbf;
  for (size_t i = 1; i < length; ++i, least = 0x80, most = 0xbf) {
    if (byte(i) < least || byte(i) > most) return 0;
  }
  return length;
}

/// Names of interfaces and values of settings can hold any bytes.
std::string quoted(std::string_view text) {
  std::string result = "\"";
  while (!text.empty()) {
    const size_t length = character_length(text);
    if (length == 0) {
      result += "\\ufffd";
    } else if (const auto first = static_cast<uint8_t>(text.front()); first < ' ') {
      result += Text::format("\\u%04x", first).c_str();
    } else {
      if (first == '"' || first == '\\') result += '\\';
      result += text.substr(0, length);
    }
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return result + '"';
}

std::string label(std::string name) {
  std::ranges::replace(name, '_', ' ');
  return name;
}

}  // namespace

std::string printable(std::string text) {
  std::ranges::replace_if(text, [](unsigned char c) { return std::iscntrl(c) != 0; }, '?');
  return text;
}

Value Value::list(std::vector<Value> items) {
  Value result;
  result.type_ = Type::kList;
  result.parts_ = std::move(items);
  return result;
}

Value Value::record(std::initializer_list<std::pair<const char*, Value>> fields) {
  Value result;
  result.type_ = Type::kRecord;
  for (const auto& [name, value] : fields) result.parts_.emplace_back(value).name_ = name;
  return result;
}

std::string Value::json() const {
  if (type_ == Type::kUnknown) return "null";
  if (type_ == Type::kLiteral) return text_;
  if (type_ == Type::kText) return quoted(text_);
  std::string inside;
  for (const Value& part : parts_) {
    if (!inside.empty()) inside += ", ";
    if (type_ == Type::kRecord) inside += quoted(part.name_) + ": ";
    inside += part.json();
  }
  return type_ == Type::kRecord ? '{' + inside + '}' : '[' + inside + ']';
}

/// A record's first field speaks for itself, and the others are labelled.
std::string Value::on_one_line() const {
  std::string line = printable(text_);
  for (const Value& part : parts_) {
    if (part.type_ == Type::kUnknown) continue;
    if (!line.empty()) line += ", " + label(part.name_) + ' ';
    line += part.on_one_line();
  }
  return line;
}

std::string Value::outline() const {
  std::string text = parts_.front().on_one_line() + '\n';
  for (const Value& field : std::span(parts_).subspan(1)) {
    if (field.type_ == Type::kUnknown) continue;
    const Value none = "none";
    std::span<const Value> lines(&field, 1);
    if (field.type_ == Type::kList) lines = field.parts_;
    if (lines.empty()) lines = {&none, 1};
    std::string name = label(field.name_);
    for (const Value& line : lines) {
      text += Text::format("  %-18s", std::exchange(name, {}).c_str()).c_str();
      text += line.on_one_line() + '\n';
    }
  }
  return text;
}

}  // namespace weft::tool
