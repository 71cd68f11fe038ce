# make [OUT=DIR]: the adapter. `make programs` adds the jobs that the tests run on it.
OUT ?= $(abspath ../../target/softmlx5)
CFLAGS ?= -O2 -g
override CFLAGS += -std=gnu11 -D_GNU_SOURCE -U_FORTIFY_SOURCE -fno-strict-aliasing -Wall -Wextra

SERVER = $(filter-out shim.c,$(wildcard *.c))
UCP = programs/ucp.c programs/ucp.h
PROGRAMS = peer churn churn-asan allreduce alltoall verbs

adapter: $(OUT)/softmlx5 $(OUT)/libsoftmlx5.so
programs: $(addprefix $(OUT)/,$(PROGRAMS))

$(OUT)/softmlx5: $(SERVER) $(wildcard *.h) | $(OUT)
	$(CC) $(CFLAGS) -o $@ $(SERVER)

$(OUT)/libsoftmlx5.so: shim.c protocol.h | $(OUT)
	$(CC) $(CFLAGS) -shared -fPIC -o $@ $< -ldl -pthread

$(OUT)/peer $(OUT)/churn: $(OUT)/%: programs/%.c $(UCP) | $(OUT)
	$(CC) $(CFLAGS) -o $@ $(filter %.c,$^) -lucp -lucs -pthread

$(OUT)/churn-asan: programs/churn.c $(UCP) | $(OUT)
	$(CC) $(CFLAGS) -fsanitize=address -o $@ $(filter %.c,$^) -lucp -lucs -pthread

$(OUT)/allreduce $(OUT)/alltoall: $(OUT)/%: programs/%.c | $(OUT)
	mpicc.openmpi $(CFLAGS) -o $@ $<

$(OUT)/verbs: programs/verbs.c | $(OUT)
	$(CC) $(CFLAGS) -o $@ $< -libverbs

$(OUT):
	mkdir -p $@

.PHONY: adapter programs
