/* The process that holds a pod's namespaces open. The lab reaches no registry to pull the usual one. */
#include <signal.h>
#include <unistd.h>

static void stop(int signal_number) { _exit(0); }

int main(void) {
    signal(SIGINT, stop);
    signal(SIGTERM, stop);
    signal(SIGCHLD, SIG_IGN);
    for (;;) pause();
}
