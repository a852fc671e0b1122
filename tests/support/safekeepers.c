/* Defines the setting by which Neon's compute is known, as its own module does. */
#include "postgres.h"
#include "fmgr.h"
#include "utils/guc.h"

PG_MODULE_MAGIC;

static char *safekeepers;

PGDLLEXPORT void _PG_init(void);

void
_PG_init(void)
{
	DefineCustomStringVariable("neon.safekeepers", "Safekeepers", NULL, &safekeepers, "",
							   PGC_SIGHUP, GUC_LIST_INPUT, NULL, NULL, NULL);
}
