/* Each expression admits only valid strings, and leaves out the forms that common parsers reject, such as
 * leap seconds and quoted mailbox names. */
#include "sample/grammar/schema/formats.h"

#include <string.h>

#include "base/macros.h"

/* RFC 3339, from the year 1 on. A leap year is a multiple of 4, or of 400 if it ends in 00. */
#define FOURTHS "(0[48]|[2468][048]|[13579][26])"
#define YEAR "([1-9]\\d{3}|0[1-9]\\d\\d|00[1-9]\\d|000[1-9])"
#define MONTH_DAY "((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define DATE "(" YEAR "-" MONTH_DAY "|(\\d\\d" FOURTHS "|" FOURTHS "00)-02-29)"
#define HOUR_MINUTE "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME HOUR_MINUTE ":[0-5]\\d(\\.\\d{1,9})?(Z|[+-]" HOUR_MINUTE ")"
#define AMOUNT "\\d{1,6}"
#define DURATION_TIME "T(" AMOUNT "H(" AMOUNT "M(" AMOUNT "S)?)?|" AMOUNT "M(" AMOUNT "S)?|" AMOUNT "S)"
#define DURATION_DATE "(" AMOUNT "Y(" AMOUNT "M(" AMOUNT "D)?)?|" AMOUNT "M(" AMOUNT "D)?|" AMOUNT "D)"
#define DURATION "P(" DURATION_DATE "(" DURATION_TIME ")?|" DURATION_TIME "|" AMOUNT "W)"

#define HEX "[0-9a-fA-F]"
#define UUID(version, variant) HEX "{8}-" HEX "{4}-" version HEX "{3}-" variant HEX "{3}-" HEX "{12}"
#define UUID_VERSION(version) UUID(version, "[89abAB]")

/* RFC 3986's forms: "::" stands for at least one group. */
#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define IPV4 "(" OCTET "\\.){3}" OCTET
#define GROUP HEX "{1,4}"
#define GROUPS(count) "(" GROUP ":){" #count "}"
#define LEADING(most) "((" GROUP ":){0," #most "}" GROUP ")?::"
#define IPV6                                                                                                 \
    "((" GROUPS(6) "|::" GROUPS(5) "|" LEADING(0) GROUPS(4) "|" LEADING(1) GROUPS(3) "|" LEADING(2)          \
        GROUPS(2) "|" LEADING(3) GROUPS(1) "|" LEADING(4) ")(" GROUP ":" GROUP "|" IPV4 ")|" LEADING(5)      \
            GROUP "|" LEADING(6) ")"
#define IPV4_INTERFACE IPV4 "/(3[0-2]|[12]?\\d)"
#define IPV6_INTERFACE IPV6 "/(12[0-8]|1[01]\\d|[1-9]?\\d)"

/* The last label starts with a letter, so that a name is never taken for an address. None is like
 * "xn--a", which would have to be valid Punycode. */
#define LABEL_END "([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
#define SUBDOMAIN "([a-zA-Z0-9]" LABEL_END "\\.)"
#define HOSTNAME "(?!(.*\\.)?[^.]{2}--)" SUBDOMAIN "*[a-zA-Z]" LABEL_END
#define ATOM "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
#define EMAIL ATOM "(\\." ATOM ")*@" SUBDOMAIN "+[a-zA-Z]{2,63}"

/* RFC 3986. */
#define URI_CHARACTER(more) "([a-zA-Z0-9._~!$&'()*+,;=" more "-]|%" HEX HEX ")"
#define SEGMENTS "(/" URI_CHARACTER(":@") "*)*"
#define AUTHORITY "//(" URI_CHARACTER(":") "*@)?(\\[" IPV6 "\\]|" URI_CHARACTER("") "*)(:\\d{0,5})?"
#define URI_PATH(first)                                                                                      \
    "(" AUTHORITY SEGMENTS "|/(" URI_CHARACTER(":@") "+" SEGMENTS ")?|" first "+" SEGMENTS ")?"
#define URI_END "(\\?" URI_CHARACTER(":@/?") "*)?(#" URI_CHARACTER(":@/?") "*)?"
#define URI "[a-zA-Z][a-zA-Z0-9+.-]*:" URI_PATH(URI_CHARACTER(":@")) URI_END
#define URI_REFERENCE URI "|" URI_PATH(URI_CHARACTER("@")) URI_END

#define POINTER "(/([^/~]|~[01])*)*"
#define BASE64(set, padding) "(" set "{4})*(" set "{2}(==)" padding "|" set "{3}=" padding ")?"

static const struct string_format FORMATS[] = {
    {"date-time", .regex = DATE "T" TIME},
    {"date", .regex = DATE},
    {"time", .regex = TIME},
    {"duration", .regex = DURATION},
    {"email", .regex = EMAIL, 254},
    {"idn-email", .regex = EMAIL, 254},
    {"hostname", .regex = HOSTNAME, 253},
    {"ipv4", .regex = IPV4},
    {"ipv6", .regex = IPV6},
    {"uuid", .regex = UUID(HEX, HEX)},
    {"uri", .regex = URI},
    {"iri", .regex = URI},
    {"url", .regex = URI},
    {"uri-reference", .regex = URI_REFERENCE},
    {"iri-reference", .regex = URI_REFERENCE},
    {"json-pointer", .regex = POINTER},
    {"relative-json-pointer", .regex = "(0|[1-9]\\d?)(#|" POINTER ")"},

    /* Pydantic's and OpenAPI's. */
    {"uuid1", .regex = UUID_VERSION("1")},
    {"uuid3", .regex = UUID_VERSION("3")},
    {"uuid4", .regex = UUID_VERSION("4")},
    {"uuid5", .regex = UUID_VERSION("5")},
    {"uuid6", .regex = UUID_VERSION("6")},
    {"uuid7", .regex = UUID_VERSION("7")},
    {"uuid8", .regex = UUID_VERSION("8")},
    {"ipvanyaddress", .regex = IPV4 "|" IPV6},
    {"ipv4interface", .regex = IPV4_INTERFACE},
    {"ipv6interface", .regex = IPV6_INTERFACE},
    {"ipvanyinterface", .regex = IPV4_INTERFACE "|" IPV6_INTERFACE},
    {"fraction", .regex = "-?\\d{1,40}(/[1-9]\\d{0,39})?"},
    {"byte", .regex = BASE64("[a-zA-Z0-9+/]", "")},
    {"base64", .regex = BASE64("[a-zA-Z0-9+/]", "")},
    {"base64url", .regex = BASE64("[a-zA-Z0-9_-]", "?")},

    /* They say what a string is for, and any string has the right form. */
    {.name = "binary"},
    {.name = "password"},
    {.name = "path"},
    {.name = "file-path"},
    {.name = "directory-path"},
};

const struct string_format *string_format_find(const char *name) {
    for (size_t i = 0; i < COUNT_OF(FORMATS); i++)
        if (strcmp(name, FORMATS[i].name) == 0) return &FORMATS[i];
    return NULL;
}
