/* A protocol is one way to spell a request and its reply, such as OpenAI's chat completions or Anthropic's messages. It
 * reads a body into api_fields, and writes what the model generates; all between is shared. A route's row names one.
 * Protocols are constants. Any thread may read a body, and a writer belongs to its reply. */
#pragma once

#include "lib/api/fields.h"

typedef struct api_reply api_reply;

typedef enum {
    WRITE_PAUSED,  /* more is ready, but `out` holds enough */
    WRITE_WAITING, /* all that was ready has been written */
    WRITE_ENDED,   /* the reply is complete, and written to its end */
} write_progress;

struct api_protocol {
    body_kind kind; /* which rows of the shared table of fields it has. Those are read first */
    /* Reads the rest of the body. */
    status (*read)(api_fields *fields, const json *body);
    /* Unless NULL, this then fills the request's prompts, in place of the shared reader of prompts to generate from. */
    status (*read_prompts)(api_request *request, const api_fields *fields);
    /* Frees what `read` left in the fields' `state`, which the request takes over. NULL if it leaves nothing. */
    void (*free_state)(void *state);

    /* The reply has its choices, but no event yet. */
    void *(*writer_new)(const api_reply *reply);
    void (*writer_free)(void *writer);
    /* NULL if its replies do not say which weights made them. It is called once, before anything is written. */
    void (*name_weights)(void *writer, api_fingerprint weights);
    /* Unless NULL, this is told of each event once its choice has taken it. */
    void (*note)(void *writer, size_t choice, const generation_event *event);
    /* Appends what is ready, and stops at the first chance once `out` holds `enough` bytes. Nothing of an unstreamed
     * reply is ready until it is complete. */
    write_progress (*write)(void *writer, strbuf *out, size_t enough);
    /* Appends the events that end a stream with an error, right after what has been written. False, with nothing
     * appended, if that stops in the middle of an event. */
    bool (*write_failure)(void *writer, strbuf *out, api_fault fault, const char *message);

    api_error_writer *write_error; /* the body of a response that is no 200 */
    const char *id_header;         /* or NULL: where its clients look for the request's id, beside X-Request-Id */
    const char *keep_alive;        /* what a silent stream sends between two events */
};

/* A comment, which every client of server-sent events skips. */
#define API_KEEP_ALIVE_COMMENT ": keep-alive\n\n"

extern const api_protocol api_chat, api_completions, api_responses, api_embeddings, api_messages;
