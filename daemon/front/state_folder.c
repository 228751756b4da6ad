#include "daemon/front/state_folder.h"

#include <errno.h>
#include <fcntl.h>
#include <pwd.h>
#include <sodium.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "lib/base/file.h"
#include "lib/base/log.h"

#define LOCK_FILE "lock"
#define DRAFT_SUFFIX ".new"

enum { FOLDER_MODE = 0700, FILE_MODE = 0600, IDENTITY_BYTES = 4 };

/* Where the daemons of this user keep their folders. As the XDG specification says, a relative path is ignored. */
static char *home_of_all(void) {
    const char *xdg = getenv("XDG_STATE_HOME"), *home = getenv("HOME");
    if (xdg && *xdg == '/') {
        return str_format("%s/lockstep", xdg);
    }
    if (!home || !*home) {
        /* A service manager may set no HOME, and the daemon is still the one that was started from a shell before. */
        const struct passwd *account = getpwuid(getuid());
        home = account ? account->pw_dir : NULL;
    }
    return home && *home ? str_format("%s/.local/state/lockstep", home) : NULL;
}

static void add_path(strbuf *identity, const char *path) {
    char *absolute = file_absolute_path(path);
    strbuf_printf(identity, "\n%s", absolute);
    free(absolute);
}

/* Two daemons that run at once differ in their address, and two projects that take turns on one address in their
 * lora.directory. The model is left out, so that the state outlives its upgrade; but port 0 tells nothing, and then the
 * model and the config file have to. A change here would lose every state that is kept under a default name. */
static char *default_name(const config *settings, int port) {
    strbuf identity = {0};
    strbuf_add(&identity, str_of(settings->server.listen.host));
    add_path(&identity, settings->lora.directory);
    if (port == 0) {
        strbuf_printf(&identity, "\n%s", settings->model.names.items[0]);
        add_path(&identity, settings->file ? settings->file : "/");
    }
    unsigned char hash[crypto_generichash_BYTES];
    char digits[2 * IDENTITY_BYTES + 1];
    crypto_generichash(hash, sizeof hash, (const unsigned char *)identity.ptr, identity.len, NULL, 0);
    strbuf_free(&identity);
    return str_format("port-%d-%s", port, sodium_bin2hex(digits, sizeof digits, hash, IDENTITY_BYTES));
}

/* NULL if nothing says where. */
static char *locate(const config *settings, int port) {
    if (settings->server.state_directory) {
        return str_copy(str_of(settings->server.state_directory));
    }
    const char *given = getenv("STATE_DIRECTORY"); /* systemd puts colons between several */
    if (given && *given) {
        return str_copy((str){given, strcspn(given, ":")});
    }
    char *home = home_of_all(), *name = default_name(settings, port);
    char *path = home ? str_format("%s/%s", home, name) : NULL;
    free(name);
    free(home);
    return path;
}

/* A record lock, unlike flock(), is not inherited by a rank that is just being started, so it always ends with the
 * front. */
static status lock(state_folder *self) {
    char *path = str_format("%s/" LOCK_FILE, self->path);
    if (file_create_parents(path, FOLDER_MODE)) {
        self->lock = open(path, O_RDWR | O_CREAT | O_CLOEXEC, FILE_MODE);
    }
    bool is_locked = self->lock >= 0 && fcntl(self->lock, F_SETLK, &(struct flock){.l_type = F_WRLCK}) == 0;
    bool is_taken = !is_locked && self->lock >= 0 && (errno == EAGAIN || errno == EACCES);
    self->unwritable = is_locked ? STATUS_OK : status_errno("cannot write to the state folder %s", self->path);
    free(path);
    if (is_taken) {
        return status_fail(STATUS_IO,
                           "another daemon is using the state folder %s; give each its own server.state_directory",
                           self->path);
    }
    return STATUS_OK;
}

static status open_for_port(state_folder *out, const config *settings, int port) {
    *out = (state_folder){.path = locate(settings, port), .lock = -1};
    if (!out->path) {
        out->unwritable = status_fail(STATUS_IO, "there is no state folder, since HOME is not set");
        return STATUS_OK;
    }
    return lock(out);
}

status state_folder_open(state_folder *out, const config *settings, int port) {
    bool takes_any_port = settings->server.listen.port == 0;
    status error = open_for_port(out, settings, takes_any_port ? 0 : port);
    if (error && takes_any_port) {
        /* Nothing but the port that each was given tells this daemon from its twin. */
        status_free(error);
        state_folder_close(out);
        error = open_for_port(out, settings, port);
        if (!error) {
            log_warning("a daemon with the same settings and port 0 is running, so this one starts without the API's "
                        "adapters, and no restart will find its own; give each a server.state_directory");
        }
    }
    return error;
}

void state_folder_close(state_folder *self) {
    if (self->path && self->lock >= 0) {
        close(self->lock);
    }
    status_free(self->unwritable);
    free(self->path);
    *self = (state_folder){0};
}

status state_folder_check_writable(const state_folder *self) {
    if (self->unwritable) {
        return status_fail(STATUS_IO, "%s", self->unwritable->message);
    }
    return access(self->path, W_OK) ? status_errno("cannot write to the state folder %s", self->path) : STATUS_OK;
}

/* These two leave the cause of a failure in errno. */
static bool write_durably(int folder, const char *name, str content) {
    int file = openat(folder, name, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NOFOLLOW, FILE_MODE);
    if (file < 0) {
        return false;
    }
    size_t written = 0;
    int failure = file_write_all(file, content, &written);
    if (!failure && fsync(file)) {
        failure = errno;
    }
    close(file);
    errno = failure;
    return !failure;
}

/* The draft's bytes must be on the disk before its new name is, and the rename is a change of the folder. */
static bool replace_in(int folder, const char *draft, const char *name, str content) {
    return write_durably(folder, draft, content) && renameat(folder, draft, folder, name) == 0 && fsync(folder) == 0;
}

status state_folder_replace(const state_folder *self, const char *name, str content) {
    TRY(state_folder_check_writable(self));
    char *draft = str_format("%s" DRAFT_SUFFIX, name);
    int folder = open(self->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    status error = folder >= 0 && replace_in(folder, draft, name, content)
                       ? STATUS_OK
                       : status_errno("cannot write %s/%s", self->path, name);
    if (folder >= 0) {
        close(folder);
    }
    free(draft);
    return error;
}
