# make OUT=DIR: the programs that the lab and the tests of real UCX run.
CFLAGS = -O1 -Wall -Wextra -Werror

all: $(OUT)/peer $(OUT)/loader $(OUT)/ranks

$(OUT)/peer: peer.c
	$(CC) $(CFLAGS) -o $@ $< -lucp -lucs
$(OUT)/loader: loader.c
	$(CC) $(CFLAGS) -o $@ $< -ldl
$(OUT)/ranks: ranks.c
	mpicc.openmpi $(CFLAGS) -o $@ $<
