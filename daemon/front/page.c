#include "daemon/front/page.h"

#include "lib/base/mem.h"

/* Declares `name` as the text of a file in page/. The assembler's paths start at the project's root. */
#define EMBED(name, file)                                                                                              \
    __asm__(".pushsection .rodata\n" #name ": .incbin \"daemon/front/page/" file "\"\n.byte 0\n.popsection");          \
    extern __attribute__((visibility("hidden"))) const char name[] /* NOLINT(bugprone-macro-parentheses) */

EMBED(page_html, "index.html");
EMBED(page_style, "style.css");
EMBED(page_icon, "icon.svg");
EMBED(page_common, "common.js");
EMBED(page_plot, "plot.js");
EMBED(page_status, "status.js");
EMBED(page_chat, "chat.js");

static const char SCRIPT[] = "text/javascript; charset=utf-8";
/* With Trusted Types required and none allowed, no script can turn text into markup. */
static const char POLICY[] = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
                             "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
                             "require-trusted-types-for 'script'; trusted-types 'none'";

struct page_file {
    const char *path, *content_type, *text;
};

static const page_file files[] = {
    {"/", "text/html; charset=utf-8", page_html},   {"/page/style.css", "text/css; charset=utf-8", page_style},
    {"/page/icon.svg", "image/svg+xml", page_icon}, {"/page/common.js", SCRIPT, page_common},
    {"/page/plot.js", SCRIPT, page_plot},           {"/page/status.js", SCRIPT, page_status},
    {"/page/chat.js", SCRIPT, page_chat},
};

const page_file *page_find(str path) {
    for (const page_file *file = files; file != files + COUNT_OF(files); file++) {
        if (str_is(path, file->path)) {
            return file;
        }
    }
    return NULL;
}

void page_respond(const page_file *file, http_exchange *exchange) {
    http_respond_static(exchange, file->content_type, str_of(file->text));
    http_add_header(exchange, "Content-Security-Policy", POLICY);
    http_add_header(exchange, "X-Content-Type-Options", "nosniff");
    /* After an upgrade, old scripts must not meet new ones. */
    http_add_header(exchange, "Cache-Control", "no-cache");
}
