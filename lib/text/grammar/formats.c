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

static const struct {
    const char *name, *pattern;
} FORMATS[] =
    {
        {"date", "^" DATE "$"},
        {"time", "^" TIME "$"},
        {"date-time", "^" DATE "T" TIME "$"},
        {"duration", "^P(" CALENDAR_SPAN "(" CLOCK_SPAN ")?|" CLOCK_SPAN "|" AMOUNT "W)$"},
        {"email", "^" MAILBOX_WORD "(\\." MAILBOX_WORD ")*@(" LABEL "\\.){1,4}[a-zA-Z]{2,24}$"},
        {"hostname", "^" LABEL "(\\." LABEL "){0,5}$"},
        {"ipv4", "^" OCTET "(\\." OCTET "){3}$"},
        {"ipv6",
         "^(" GROUPS("7") "|::" GROUPS("0,6") "?|" GROUPS("0") "::" GROUPS("0,5") "?|" GROUPS("1") "::" GROUPS("0,4") "?|" GROUPS("2") "::" GROUPS(
             "0,3") "?|" GROUPS("3") "::" GROUPS("0,2") "?|" GROUPS("4") "::" GROUPS("0,1") "?|" GROUPS("5") ":"
                                                                                                             ":" GROUPS("0") "?|" GROUPS(
                                                                                                                 "6") "::)$"},
        {"uuid", "^" HEX "{8}(-" HEX "{4}){3}-" HEX "{12}$"},
        {"uri", "^[a-zA-Z][a-zA-Z\\d+.-]*:(//[\\w.~-]+(:\\d{1,5})?" SEGMENTS "|(///|/)?" PATH_CHARACTER "+" SEGMENTS
                ")(\\?" QUERY ")?(#" QUERY ")?$"},
};

const char *regex_of_format(str name) {
    for (size_t i = 0; i < COUNT_OF(FORMATS); i++) {
        if (str_is(name, FORMATS[i].name)) {
            return FORMATS[i].pattern;
        }
    }
    return NULL;
}
