/* Reads the command line, and runs the command that it names. */
#include <ctype.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "daemon/cluster/node/node.h"
#include "daemon/commands/check.h"
#include "daemon/commands/doctor.h"
#include "daemon/config/keys.h"
#include "daemon/front/front.h"
#include "daemon/rank/rank.h"
#include "daemon/systemd/notify.h"
#include "daemon/version.h"
#include "lib/backend/cuda_library.h"
#include "lib/base/vec.h"

static const char VERSION[] = "lockstepd " LOCKSTEP_VERSION "\n";
static const char HELP[] =
    "Serves a Hugging Face model over an OpenAI-style HTTP API, sharded over GPUs or on the CPU.\n"
    "\n"
    "Usage:\n"
    "  lockstepd [OPTIONS]        serve\n"
    "  lockstepd check [OPTIONS]  validate the settings and the model, and print each rank's\n"
    "                             shard and memory plan, without loading weights\n"
    "  lockstepd doctor [OPTIONS] report on GPUs, NCCL, /dev/shm and limits, then form the world\n"
    "                             and check and time each collective; needs no model\n"
    "\n"
    "Options:\n"
    "  -c FILE                    read settings from an INI file\n"
    "  --model PATH_OR_HUB_ID     the model: a folder, or a hub id such as owner/name\n"
    "  --set SECTION.KEY=VALUE    override one setting; may be repeated\n"
    "  --help                     print this text\n"
    "  --version                  print the version\n"
    "\n"
    "Example:\n"
    "  lockstepd --model HuggingFaceTB/SmolLM2-135M-Instruct --set server.listen=127.0.0.1:8080\n"
    "\n"
    "The settings are described in docs/configuration.md.\n";

typedef struct {
    const char *reply;                         /* to print, in place of any command */
    status (*command)(const config *settings); /* NULL to serve */
    const char *file, *model;
    VEC(const char *) settings;
} command_line;

static const char *nearest_argument(str argument) {
    static const char *const known[] = {"check", "doctor", "-c", "--model", "--set", "--help", "--version", NULL};
    /* vLLM's users type the first two by habit. */
    if (str_is(argument, "serve")) {
        return "--model PATH_OR_HUB_ID, with no command";
    }
    if (str_is(argument, "--config")) {
        return "-c FILE";
    }
    return memchr(argument.ptr, '/', argument.len) ? "--model PATH_OR_HUB_ID" : config_nearest(argument, known);
}

static status refuse_argument(str argument) {
    char *advice = config_advise_on_vllm_option(argument, true);
    advice = advice ? advice : str_format("the nearest is %s", nearest_argument(argument));
    status error = status_fail(STATUS_INVALID, "unknown argument \"%.*s\"; %s. See lockstepd --help",
                               STR_ARG(str_excerpt(argument, CONFIG_QUOTED_BYTES)), advice);
    free(advice);
    return error;
}

/* Takes an option with its value, which follows '=' or is the next argument, and moves *rest past both. */
static status take_option(command_line *self, char ***rest) {
    const char *argument = *(*rest)++;
    str name = {argument, strcspn(argument, "=")};
    const char **single = str_is(name, "-c") ? &self->file : str_is(name, "--model") ? &self->model : NULL;
    if (!single && !str_is(name, "--set")) {
        return refuse_argument(name);
    }
    const char *value = argument[name.len] ? argument + name.len + 1 : **rest ? *(*rest)++ : "";
    if (!*value || str_starts_with(str_of(value), STR("--"))) {
        return status_fail(STATUS_INVALID, "%.*s needs a value. See lockstepd --help", STR_ARG(name));
    }
    if (!single) {
        VEC_PUSH(&self->settings, value);
    } else if (*single) {
        return status_fail(STATUS_INVALID, "%.*s is given twice", STR_ARG(name));
    } else {
        *single = value;
    }
    return STATUS_OK;
}

static status parse_command_line(command_line *self, char **rest) {
    while (*rest && !self->reply) {
        str argument = str_of(*rest);
        if (str_is(argument, "--help") || str_is(argument, "-h")) {
            self->reply = HELP;
        } else if (str_is(argument, "--version")) {
            self->reply = VERSION;
        } else if (str_is(argument, "check") || str_is(argument, "doctor")) {
            self->command = str_is(argument, "check") ? check_run : doctor_run;
            rest++;
        } else {
            TRY(take_option(self, &rest));
        }
    }
    return STATUS_OK;
}

/* Its error goes to the log, and comes back without a message. */
static status serve(const config *settings, const config_sources *sources) {
    signal(SIGHUP, SIG_IGN); /* until a loop takes it */
    log_configure(&settings->log);
    notify_start(settings);
    status error = settings->world.backend == CONFIG_BACKEND_CPU ? STATUS_OK : cuda_library_pin();
    if (!error) {
        error = settings->world.node_rank ? node_serve(settings, sources) : front_serve(settings, sources);
    }
    if (error) {
        log_error("%s", error->message);
        notify_status("Failed: %s", error->message);
        error->message[0] = '\0';
    }
    log_flush();
    return error;
}

static status run(const command_line *self) {
    if (self->reply) {
        fputs(self->reply, stdout);
        return STATUS_OK;
    }
    config settings;
    config_sources sources = {self->file, self->model, self->settings.items, self->settings.count,
                              self->command == doctor_run};
    TRY(config_load(&settings, &sources));
    char source[16];
    snprintf(source, sizeof source, settings.world.node_rank ? "node %d" : "front", settings.world.node_rank);
    log_setup(source, settings.log.level);
    status error = self->command ? self->command(&settings) : serve(&settings, &sources);
    config_free(&settings);
    return error;
}

/* A message may quote a downloaded file, which must not get to drive the terminal. */
static void print_error(status error) {
    for (char *byte = error->message; *byte; byte++) {
        if (iscntrl((unsigned char)*byte)) {
            *byte = ' ';
        }
    }
    fprintf(stderr, "lockstepd: %s\n", error->message);
}

/* A socket would take the number of one that is closed, and get the log. */
static void fill_standard_streams(void) {
    for (int stream = STDIN_FILENO; stream <= STDERR_FILENO; stream++) {
        if (fcntl(stream, F_GETFD) < 0) {
            open("/dev/null", O_RDWR);
        }
    }
}

int main(int argc, char **argv) {
    fill_standard_streams();
    if (rank_is_command(argc, argv)) {
        return rank_main(argc, argv);
    }
    command_line line = {0};
    status error = parse_command_line(&line, argv + MIN_OF(argc, 1));
    if (!error) {
        error = run(&line);
    }
    VEC_FREE(&line.settings);
    if (fflush(stdout) != 0 && !error) {
        error = status_errno("cannot write to standard output");
    }
    if (!error) {
        return EXIT_SUCCESS;
    }
    if (*error->message) {
        print_error(error);
    }
    status_free(error);
    return EXIT_FAILURE;
}
