// Each pattern stays within what both JSON Schema's validators and pydantic take for that format.
#include <map>
#include <set>

#include "text/grammar/patterns.h"
#include "text/grammar/schema.h"

namespace plancha::text {
namespace {

using Formats = std::map<std::string, std::string, std::less<>>;

const std::string kOctet = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))",
                  kIpv4 = kOctet + R"((\.)" + kOctet + "){3}";
const std::string kDomain = R"(([a-z\d]{1,24}(-[a-z\d]+)*\.)+[a-z]{2,24})";

void add_times(Formats& formats) {
  const std::string leap = "(0[48]|[2468][048]|[13579][26])";
  const std::string date =
      R"(([1-9]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|)" +
      formatted(R"(([1-9]\d{0}|([2468][048]|[13579][26])00)-02-29))", leap);
  const std::string minutes = R"(([01]\d|2[0-3]):[0-5]\d)", local_time = minutes + R"(:[0-5]\d(\.\d{1,6})?)",
                    time = local_time + "(Z|[+-]" + minutes + ")";
  // RFC 3339 leaves out no unit between two others.
  const std::string span_of_time = R"(T(\d{1,4}H(\d{1,4}M(\d{1,6}S)?)?|\d{1,4}M(\d{1,6}S)?|\d{1,6}S))",
                    span_of_days = R"((\d{1,4}Y(\d{1,4}M(\d{1,5}D)?)?|\d{1,4}M(\d{1,5}D)?|\d{1,5}D))";
  formats.insert({{"date", date},
                  {"time", time},
                  {"date-time", date + "T" + time},
                  {"time-local", local_time},
                  {"date-time-local", date + "T" + local_time},
                  {"duration", formatted(R"(P({0}({1})?|{1}|\d{{1,4}}W))", span_of_days, span_of_time)}});
}

/// The bits past the prefix are zeros.
std::string ipv4_network() {
  std::vector<std::string> forms{R"(0\.0\.0\.0/0)"};
  for (int prefix = 1; prefix <= 32; ++prefix) {
    const int whole = (prefix - 1) / 8, unit = 1 << (8 * (whole + 1) - prefix);
    std::vector<int> values;
    for (int value = 0; value < 256; value += unit) values.push_back(value);
    forms.push_back(formatted(R"(({}\.){{{}}}({})(\.0){{{}}}/{})", kOctet, whole,
                              unit == 1 ? kOctet : join(values, "|"), 3 - whole, prefix));
  }
  return join(forms, "|");
}

void add_addresses(Formats& formats) {
  const std::string group = R"([\da-fA-F]{1,4})";
  const auto groups = [&](int least, int most) {
    return formatted("({0}(:{0}){{{1},{2}}}){3}", group, std::max(least - 1, 0), most - 1,
                     least == 0 ? "?" : "");
  };
  std::string ipv6 = groups(8, 8) + "|::" + groups(0, 7), network = "::/0|" + groups(8, 8) + "/128";
  for (int before = 1; before < 8; ++before) {
    ipv6 += "|" + groups(before, before) + "::" + (before < 7 ? groups(0, 7 - before) : "");
    std::vector<int> prefixes;  // that cover the groups given
    for (int prefix = 16 * before; prefix <= 128; prefix += 4) prefixes.push_back(prefix);
    network += formatted("|{}::/({})", groups(before, before), join(prefixes, "|"));
  }
  const auto add = [&](std::string_view kind, std::string_view any, const std::string& v4,
                       const std::string& v6) {
    formats[formatted("ipv4{}", kind)] = v4;
    formats[formatted("ipv6{}", kind)] = v6;
    formats[formatted("ipvany{}", any)] = v4 + "|" + v6;
  };
  add("", "address", kIpv4, ipv6);
  add("network", "network", ipv4_network(), network);
  add("interface", "interface", kIpv4 + R"(/(3[0-2]|[12]?\d))",
      "(" + ipv6 + R"()/(12[0-8]|1[01]\d|[1-9]?\d))");
}

Formats all_formats() {
  const std::string email = R"([\w+-]{1,24}(\.[\w+-]+)*@)" + kDomain;
  const std::string in_uri = R"(([\w/?.~:@!$&'()*+,;=-]|%[\dA-Fa-f]{2})*)";
  const std::string web = formatted(
      R"(https?://({0}|localhost|{1})(:\d{{1,4}}|:[1-5]\d{{4}})?([/?]{2})?(#{2})?)", kDomain, kIpv4, in_uri);
  Formats formats{
      {"uuid", R"([\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12})"},
      {"email", email},
      {"name-email", R"([A-Za-z]+( [A-Za-z]+)* <)" + email + ">"},
      {"hostname", kDomain + "|localhost"},
      {"uri", web},
      {"iri", web},
      {"uri-reference", web + R"(|/?[\w.~-]+(/[\w.~-]+)*/?)"},
      {"json-pointer", R"((/([^/~]|~[01])*)*)"},
      {"base64", R"(([A-Za-z\d+/]{4})*([A-Za-z\d+/][AQgw]==|[A-Za-z\d+/]{2}[AEIMQUYcgkosw048]=)?)"},
      {"base64url", R"(([\w-]{4})*([\w-][AQgw]==|[\w-]{2}[AEIMQUYcgkosw048]=)?)"}};
  formats["byte"] = formats["base64"];
  for (int version = 1; version <= 8; ++version) {
    formats[formatted("uuid{}", version)] =
        formatted(R"([\da-f]{{8}}-[\da-f]{{4}}-{}[\da-f]{{3}}-[89ab][\da-f]{{3}}-[\da-f]{{12}})", version);
  }
  add_times(formats);
  add_addresses(formats);
  return formats;
}

}  // namespace

std::optional<std::string> format_pattern(std::string_view format, bool any_scheme) {
  static const Formats formats = all_formats();
  static const std::set<std::string_view> unchecked{"path",  "binary", "password", "int32",
                                                    "int64", "float",  "double"};
  if (unchecked.contains(format)) return {};
  if (any_scheme && format == "uri") return R"(^[A-Za-z][A-Za-z\d+.-]*:\S*$)";
  const auto found = formats.find(format);
  if (found == formats.end()) refuse_schema("the \"format\" {} is not supported", json_quote(format));
  return "^(" + found->second + ")$";
}

}  // namespace plancha::text
