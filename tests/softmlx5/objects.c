/* Each node's table of numbered objects. */
#include "adapter.h"
#include <err.h>
#include <stdlib.h>

enum { FIRST_NUMBER = 0x100 };

/* Numbers go round, so that one is not used again soon. */
static uint32_t free_number(struct node *node)
{
    for (int tried = 0; tried < MAX_OBJECTS; tried++) {
        node->last_number++;
        if (node->last_number < FIRST_NUMBER || node->last_number == MAX_OBJECTS)
            node->last_number = FIRST_NUMBER;
        if (!node->objects[node->last_number])
            return node->last_number;
    }
    errx(1, "node %d has run out of object numbers", node->lid);
}

void *create_object(struct client *client, enum kind kind, size_t size)
{
    struct object *object = calloc(1, size);
    if (!object)
        err(1, "cannot make an object");
    object->kind = kind;
    object->number = free_number(client->node);
    object->client = client;
    object->next = client->objects;
    client->objects = object;
    client->node->objects[object->number] = object;
    return object;
}

void *find_object(const struct node *node, uint32_t number, enum kind kind)
{
    struct object *object = node && number < MAX_OBJECTS ? node->objects[number] : NULL;
    return object && object->kind == kind ? object : NULL;
}

void destroy_object(struct object *object)
{
    struct object **link = &object->client->objects;
    while (*link != object)
        link = &(*link)->next;
    *link = object->next;
    object->client->node->objects[object->number] = NULL;
    if (object->kind == CQ && ((struct cq *)object)->channel >= 0)
        close(((struct cq *)object)->channel);
    free(object);
}
