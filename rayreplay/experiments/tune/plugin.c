/* A tuner plugin for NCCL 2.22 and later, and for the RCCL releases based on them. It applies the rules in
   the file that NCCL_TUNER_CONFIG_FILE names, and leaves every other call to the library.

       cc -O2 -shared -fPIC -o libnccl-tuner-rayreplay.so plugin.c

   A rule is one line, in the format that RCCL's built-in tuner reads too:

       collective,min_bytes,max_bytes,algorithm,protocol,channels,nodes,ranks[,pipeline_ops[,registered]]
       allreduce,1048576,2097152,tree,ll128,-1,4,32

   -1 stands for the library's own number of channels, and in the later fields for any value. The first rule
   that fits a call, and whose algorithm and protocol the library offers for it, is applied.

   It needs no header of the library: the few numbers and the two structures below are its stable interface. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { SUCCESS = 0, SYSTEM_ERROR = 2, INVALID_USAGE = 5 }; /* ncclResult_t */
enum { LOG_WARN = 2, LOG_INFO = 3, SUBSYSTEM_TUNING = 0x40 };
typedef void (*Logger)(int level, unsigned long subsystems, const char *file, int line, const char *format, ...);

#define LOG(level, ...) \
  do { if (logger) logger(level, SUBSYSTEM_TUNING, __FILE__, __LINE__, "TUNER/rayreplay: " __VA_ARGS__); } while (0)

/* Each name is at the position of its number in the library. */
static const char *const COLLECTIVES[] = {"broadcast", "reduce", "allgather", "reducescatter", "allreduce", NULL};
static const char *const ALGORITHMS[] = {"tree", "ring", "collnet_direct", "collnet_chain", "nvls", "nvls_tree",
                                         "pat", NULL};
static const char *const PROTOCOLS[] = {"ll", "ll128", "simple", NULL};

typedef struct {
  int collective, algorithm, protocol, channels, nodes, ranks, pipeline_ops, registered;
  size_t min_bytes, max_bytes;
} Rule;

/* The rules for one communicator. */
typedef struct {
  Rule *rules;
  int count;
} Table;

static int number_of(const char *name, const char *const *names) {
  for (int number = 0; names[number]; number++)
    if (!strcasecmp(name, names[number])) return number;
  return -1;
}

static int fits(int wanted, size_t actual) { return wanted == -1 || (size_t)wanted == actual; }

/* Returns 0 if the line is not a rule. */
static int parse(const char *line, Rule *rule) {
  char collective[16], algorithm[16], protocol[16];
  int end = 0;
  rule->pipeline_ops = rule->registered = -1;
  int fields = sscanf(line, " %15[^, \t] , %zu , %zu , %15[^, \t] , %15[^, \t] , %d , %d , %d %n, %d %n, %d %n",
                      collective, &rule->min_bytes, &rule->max_bytes, algorithm, protocol, &rule->channels,
                      &rule->nodes, &rule->ranks, &end, &rule->pipeline_ops, &end, &rule->registered, &end);
  if (fields < 8 || line[end]) return 0;
  rule->collective = number_of(collective, COLLECTIVES);
  rule->algorithm = number_of(algorithm, ALGORITHMS);
  rule->protocol = number_of(protocol, PROTOCOLS);
  return rule->collective >= 0 && rule->algorithm >= 0 && rule->protocol >= 0;
}

/* A file that cannot be read is an error, which stops the communicator from being created. Going on without
   the rules would be worse: if other nodes have them, the ranks choose different algorithms and hang. */
static int load(Table *table, const char *path, size_t ranks, size_t nodes, Logger logger) {
  FILE *file = fopen(path, "r");
  if (!file) {
    LOG(LOG_WARN, "cannot open %s: %s", path, strerror(errno));
    return SYSTEM_ERROR;
  }
  char *line = NULL;
  size_t capacity = 0;
  int status = SUCCESS;
  for (int number = 1; status == SUCCESS && getline(&line, &capacity, file) >= 0; number++) {
    const char *text = strncmp(line, "\xEF\xBB\xBF", 3) ? line : line + 3; /* a byte order mark */
    text += strspn(text, " \t\r\n");
    if (!*text || *text == '#') continue;
    Rule rule;
    if (!parse(text, &rule)) {
      LOG(LOG_WARN, "%s:%d is not a rule like allreduce,0,4096,tree,ll,-1,4,32", path, number);
      status = INVALID_USAGE;
    } else if (fits(rule.ranks, ranks) && fits(rule.nodes, nodes)) {
      Rule *rules = realloc(table->rules, (table->count + 1) * sizeof rule);
      if (rules) {
        rules[table->count++] = rule;
        table->rules = rules;
      } else {
        status = SYSTEM_ERROR;
      }
    }
  }
  if (status == SUCCESS && ferror(file)) {
    LOG(LOG_WARN, "cannot read %s: %s", path, strerror(errno));
    status = SYSTEM_ERROR;
  }
  free(line);
  fclose(file);
  if (status == SUCCESS)
    LOG(LOG_INFO, "Loaded %d rules for %zu ranks on %zu nodes from %s", table->count, ranks, nodes, path);
  return status;
}

static int destroy(void *context) {
  if (context) free(((Table *)context)->rules);
  free(context);
  return SUCCESS;
}

static int init(size_t ranks, size_t nodes, Logger logger, void **context) {
  const char *path = getenv("NCCL_TUNER_CONFIG_FILE");
  Table *table = calloc(1, sizeof *table);
  int status = !table ? SYSTEM_ERROR : path ? load(table, path, ranks, nodes, logger) : SUCCESS;
  if (status != SUCCESS) destroy(table);
  *context = status == SUCCESS ? table : NULL;
  return status;
}

/* Despite its type, `cost_table` is one array of float[algorithms][protocols]. The library takes the entry with
   the least cost, and has set those that it does not offer to -1. */
static int choose(void *context, int collective, size_t bytes, int pipeline_ops, float **cost_table,
                  int algorithms, int protocols, int registered, int *channels) {
  const Table *table = context;
  for (int index = 0; index < table->count; index++) {
    const Rule *rule = &table->rules[index];
    if (rule->collective != collective || bytes < rule->min_bytes || bytes > rule->max_bytes) continue;
    if (!fits(rule->pipeline_ops, pipeline_ops) || !fits(rule->registered, registered)) continue;
    if (rule->algorithm >= algorithms || rule->protocol >= protocols) continue;
    float *cost = (float *)cost_table + rule->algorithm * protocols + rule->protocol;
    if (*cost < 0) continue;
    *cost = 0;
    if (rule->channels > 0) *channels = rule->channels;
    break;
  }
  return SUCCESS;
}

static int choose_v3(void *context, int collective, size_t bytes, int pipeline_ops, float **cost_table,
                     int algorithms, int protocols, int *channels) {
  return choose(context, collective, bytes, pipeline_ops, cost_table, algorithms, protocols, 0, channels);
}

/* For NCCL 2.24 and later. */
const struct {
  const char *name;
  int (*init)(size_t, size_t, Logger, void **);
  int (*getCollInfo)(void *, int, size_t, int, float **, int, int, int, int *);
  int (*destroy)(void *);
} ncclTunerPlugin_v4 = {"rayreplay", init, choose, destroy};

/* For 2.22 and 2.23. */
const struct {
  const char *name;
  int (*init)(size_t, size_t, Logger, void **);
  int (*getCollInfo)(void *, int, size_t, int, float **, int, int, int *);
  int (*destroy)(void *);
} ncclTunerPlugin_v3 = {"rayreplay", init, choose_v3, destroy};
