/* Each pattern takes only valid texts, and the usual ones. It leaves out such rarities as leap seconds, quoted names in
 * addresses and bracketed hosts in URIs. */
#include "lib/text/grammar/regex.h"

#define YEAR "([1-9]\\d{3}|0[1-9]\\d\\d|00[1-9]\\d|000[1-9])"
#define BY_FOUR "(0[48]|[2468][048]|[13579][26])"
#define DAY "((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define DATE "(" YEAR "-" DAY "|(\\d\\d" BY_FOUR "|" BY_FOUR "00)-02-29)"
#define HOUR_MINUTE "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME HOUR_MINUTE ":[0-5]\\d(\\.\\d{1,9})?(Z|[+-]" HOUR_MINUTE ")"
#define AMOUNT "\\d{1,9}"
#define CLOCK_SPAN "T(" AMOUNT "H(" AMOUNT "M(" AMOUNT "S)?)?|" AMOUNT "M(" AMOUNT "S)?|" AMOUNT "S)"
#define CALENDAR_SPAN "(" AMOUNT "Y(" AMOUNT "M(" AMOUNT "D)?)?|" AMOUNT "M(" AMOUNT "D)?|" AMOUNT "D)"
#define LABEL "[a-zA-Z\\d]([a-zA-Z\\d-]{0,38}[a-zA-Z\\d])?"
#define MAILBOX_WORD "[\\w!#$%&'*+/=?^`{|}~-]+"
#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define HEX "[\\da-fA-F]"
#define GROUP HEX "{1,4}"
#define GROUPS(more) "(" GROUP "(:" GROUP "){" more "})"
#define PATH_CHARACTER "([\\w.~!$&'()*+,;=:@-]|%" HEX HEX ")"
#define SEGMENTS "(/" PATH_CHARACTER "*)*"
#define QUERY "(" PATH_CHARACTER "|[/?])*"
#define UUID(version, variant) "^" HEX "{8}-" HEX "{4}-" version HEX "{3}-" variant HEX "{3}-" HEX "{12}$"
#define VERSIONED_UUID(version) UUID(version, "[89abAB]")
#define IPV4 OCTET "(\\." OCTET "){3}"
#define GAP(before, after) "|" GROUPS(before) "::" GROUPS(after) "?"
#define GAPS GAP("0", "0,5") GAP("1", "0,4") GAP("2", "0,3") GAP("3", "0,2") GAP("4", "0,1") GAP("5", "0")
/* An IPv4 address may stand for the last two groups. */
#define LEADING(times) "(" GROUP ":){" times "}"
#define MIXED_GAP(before, after) "|" GROUPS(before) "::" LEADING(after)
#define MIXED_GAPS                                                                                                     \
    MIXED_GAP("0", "0,4") MIXED_GAP("1", "0,3") MIXED_GAP("2", "0,2") MIXED_GAP("3", "0,1") MIXED_GAP("4", "0")
#define MIXED "(" LEADING("6") "|::" LEADING("0,5") MIXED_GAPS ")" IPV4
#define IPV6 "(" GROUPS("7") "|::" GROUPS("0,6") "?" GAPS "|" GROUPS("6") "::|" MIXED ")"
#define IPV4_INTERFACE IPV4 "(/(3[0-2]|[12]?\\d))?"
#define IPV6_INTERFACE IPV6 "(/(12[0-8]|1[01]\\d|[1-9]?\\d))?"

/* A network has no bit set past its prefix. These are the octets that use only their first so many bits. */
#define BITS_1 "(0|128)"
#define BITS_2 "(" BITS_1 "|64|192)"
#define BITS_3 "(" BITS_2 "|32|96|160|224)"
#define BITS_4 "(" BITS_3 "|16|48|80|112|144|176|208|240)"
#define BITS_5 "(" BITS_4 "|8|24|40|56|72|88|104|120|136|152|168|184|200|216|232|248)"
#define BITS_6 "([048]|[2468][048]|1[02468][048]|1?[13579][26]|2[024][048]|2[13]6|2[135]2)"
#define BITS_7 "((1\\d|2[0-4]|[1-9])?[02468]|25[024])"
/* The eight prefixes that end in one octet, with `zeros` after it. */
#define PREFIXES(zeros, p1, p2, p3, p4, p5, p6, p7, p8)                                                                \
    "(" BITS_1 zeros #p1 "|" BITS_2 zeros #p2 "|" BITS_3 zeros #p3 "|" BITS_4 zeros #p4 "|" BITS_5 zeros #p5           \
    "|" BITS_6 zeros #p6 "|" BITS_7 zeros #p7 "|" OCTET zeros #p8 ")"
#define IN_OCTET_1 PREFIXES("(\\.0){3}/", 1, 2, 3, 4, 5, 6, 7, 8)
#define IN_OCTET_2 OCTET "\\." PREFIXES("(\\.0){2}/", 9, 10, 11, 12, 13, 14, 15, 16)
#define IN_OCTET_3 "(" OCTET "\\.){2}" PREFIXES("\\.0/", 17, 18, 19, 20, 21, 22, 23, 24)
#define IN_OCTET_4 "(" OCTET "\\.){3}" PREFIXES("/", 25, 26, 27, 28, 29, 30, 31, 32)

static const struct {
    const char *name, *pattern;
} FORMATS[] = {
    {"date", "^" DATE "$"},
    {"time", "^" TIME "$"},
    {"date-time", "^" DATE "T" TIME "$"},
    {"duration", "^P(" CALENDAR_SPAN "(" CLOCK_SPAN ")?|" CLOCK_SPAN "|" AMOUNT "W)$"},
    {"email", "^" MAILBOX_WORD "(\\." MAILBOX_WORD ")*@(" LABEL "\\.){1,4}[a-zA-Z]{2,24}$"},
    /* Which labels in Punycode are valid is beyond a pattern. */
    {"hostname", "^(?!(.*\\.)?[xX][nN]--)" LABEL "(\\." LABEL "){0,5}$"},
    {"ipv4", "^" IPV4 "$"},
    {"ipv6", "^" IPV6 "$"},
    {"uuid", UUID(HEX, HEX)},
    {"uri", "^[a-zA-Z][a-zA-Z\\d+.-]*:(//[\\w.~-]+(:\\d{1,5})?" SEGMENTS "|(///|/)?" PATH_CHARACTER "+" SEGMENTS
            ")(\\?" QUERY ")?(#" QUERY ")?$"},
    /* Pydantic's own. */
    {"uuid1", VERSIONED_UUID("1")},
    {"uuid3", VERSIONED_UUID("3")},
    {"uuid4", VERSIONED_UUID("4")},
    {"uuid5", VERSIONED_UUID("5")},
    {"uuid6", VERSIONED_UUID("6")},
    {"uuid7", VERSIONED_UUID("7")},
    {"uuid8", VERSIONED_UUID("8")},
    {"ipvanyaddress", "^(" IPV4 "|" IPV6 ")$"},
    {"ipv4interface", "^" IPV4_INTERFACE "$"},
    {"ipv6interface", "^" IPV6_INTERFACE "$"},
    {"ipvanyinterface", "^(" IPV4_INTERFACE "|" IPV6_INTERFACE ")$"},
    {"ipv4network", "^(" IPV4 "|0\\.0\\.0\\.0/0|" IN_OCTET_1 "|" IN_OCTET_2 "|" IN_OCTET_3 "|" IN_OCTET_4 ")$"},
};

const char *regex_of_format(str name) {
    for (size_t i = 0; i < COUNT_OF(FORMATS); i++) {
        if (str_is(name, FORMATS[i].name)) {
            return FORMATS[i].pattern;
        }
    }
    return NULL;
}
