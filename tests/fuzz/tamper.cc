#include "tests/fuzz/tamper.h"

#include <google/protobuf/message.h>

#include <array>
#include <bit>
#include <vector>

#include "lib/base/invariant.h"

namespace lightship::fuzz {
namespace {

using Field = google::protobuf::FieldDescriptor;
using google::protobuf::Message;

std::string AnyText(Choices& choose) {
  static constexpr std::array kWords = {"", "a", "b", "c", "job", "\n", "\xc3\xa9"};
  const size_t word = choose.Below(kWords.size() + 1);
  return word < kWords.size() ? kWords[word] : std::string(choose.Below(256) * 3, 'x');
}

// Sets a scalar, or adds one to a list.
void Put(Message& message, const Field* field, Choices& choose) {
  const auto& with = *message.GetReflection();
  using With = google::protobuf::Reflection;
  const auto put = [&](auto set, auto add, auto value) {
    (with.*(field->is_repeated() ? add : set))(&message, field, value);
  };
  switch (field->cpp_type()) {
    case Field::CPPTYPE_UINT64:
      return put(&With::SetUInt64, &With::AddUInt64,
                 choose.Number(field->is_repeated() ? 0 : with.GetUInt64(message, field)));
    case Field::CPPTYPE_UINT32:
      return put(&With::SetUInt32, &With::AddUInt32, static_cast<uint32_t>(choose.Number(4)));
    case Field::CPPTYPE_INT64:
      return put(&With::SetInt64, &With::AddInt64, static_cast<int64_t>(choose.Number()));
    case Field::CPPTYPE_INT32:
      return put(&With::SetInt32, &With::AddInt32, static_cast<int32_t>(choose.Number()));
    case Field::CPPTYPE_DOUBLE:
      return put(&With::SetDouble, &With::AddDouble, std::bit_cast<double>(choose.Number()));
    case Field::CPPTYPE_BOOL:
      return put(&With::SetBool, &With::AddBool, choose.Below(2) == 0);
    case Field::CPPTYPE_ENUM:
      return put(&With::SetEnumValue, &With::AddEnumValue, static_cast<int>(choose.Below(12)) - 1);
    case Field::CPPTYPE_STRING:
      return field->is_repeated() ? with.AddString(&message, field, AnyText(choose))
                                  : with.SetString(&message, field, AnyText(choose));
    default:
      return;
  }
}

void ChangeAField(Message& message, Choices& choose) {
  const auto& with = *message.GetReflection();
  std::vector<const Field*> fields;
  if (choose.Below(2) == 0) with.ListFields(message, &fields);
  if (fields.empty()) {
    const auto& type = *message.GetDescriptor();
    for (int i = 0; i < type.field_count(); ++i) fields.push_back(type.field(i));
  }
  if (fields.empty()) return;
  const Field* field = fields[choose.Below(fields.size())];
  if (choose.Below(8) == 7) return with.ClearField(&message, field);
  if (field->cpp_type() != Field::CPPTYPE_MESSAGE) return Put(message, field, choose);
  if (!field->is_repeated()) return ChangeAField(*with.MutableMessage(&message, field), choose);
  const int size = with.FieldSize(message, field);
  const auto index = static_cast<int>(choose.Below(size + 1));
  ChangeAField(index == size ? *with.AddMessage(&message, field)
                             : *with.MutableRepeatedMessage(&message, field, index),
               choose);
}

}  // namespace

void Tamper(Message& message, Choices& choose) {
  if (choose.Below(16) != 15) return ChangeAField(message, choose);
#if GOOGLE_PROTOBUF_VERSION < 4022000
  const google::protobuf::LogSilencer about_bad_text;
#endif
  const std::string good = message.SerializeAsString();
  if (!message.ParseFromString(choose.Damage(good))) INVARIANT(message.ParseFromString(good));
}

}  // namespace lightship::fuzz
