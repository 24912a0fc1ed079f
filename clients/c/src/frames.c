/* Converts response frames from msgpack to jansson values. Binary data becomes a string, which need not be UTF-8. */
#include <math.h>
#include <string.h>

#include "internal.h"

static json_t *convert_object(const msgpack_object *object);

static json_t *convert_array(msgpack_object_array items) {
    json_t *array = json_array();
    for (uint32_t index = 0; index < items.size; index++)
        if (json_array_append_new(array, convert_object(&items.ptr[index]))) {
            json_decref(array);
            return NULL;
        }
    return array;
}

static json_t *convert_map(msgpack_object_map pairs) {
    json_t *object = json_object();
    for (uint32_t index = 0; index < pairs.size; index++) {
        const msgpack_object *key = &pairs.ptr[index].key, *value = &pairs.ptr[index].val;
        if (key->type == MSGPACK_OBJECT_STR &&
            json_object_setn_new_nocheck(object, key->via.str.ptr, key->via.str.size, convert_object(value))) {
            json_decref(object);
            return NULL;
        }
    }
    return object;
}

/* Returns NULL if allocation fails. */
static json_t *convert_object(const msgpack_object *object) {
    switch (object->type) {
    case MSGPACK_OBJECT_BOOLEAN:
        return json_boolean(object->via.boolean);
    case MSGPACK_OBJECT_POSITIVE_INTEGER:
    case MSGPACK_OBJECT_NEGATIVE_INTEGER:
        return json_integer(object->via.i64);
    case MSGPACK_OBJECT_FLOAT32:
    case MSGPACK_OBJECT_FLOAT64:
        return isfinite(object->via.f64) ? json_real(object->via.f64) : json_null();
    case MSGPACK_OBJECT_STR:
        return json_stringn_nocheck(object->via.str.ptr, object->via.str.size);
    case MSGPACK_OBJECT_BIN:
        return json_stringn_nocheck(object->via.bin.ptr, object->via.bin.size);
    case MSGPACK_OBJECT_ARRAY:
        return convert_array(object->via.array);
    case MSGPACK_OBJECT_MAP:
        return convert_map(object->via.map);
    default: /* No field that the library reads has an extension type. */
        return json_null();
    }
}

bool rgma_unpack_frames(msgpack_unpacker *unpacker, const char *data, size_t size, json_t *frames) {
    if (!msgpack_unpacker_reserve_buffer(unpacker, size))
        return false;
    memcpy(msgpack_unpacker_buffer(unpacker), data, size);
    msgpack_unpacker_buffer_consumed(unpacker, size);
    msgpack_unpacked unpacked;
    msgpack_unpacked_init(&unpacked);
    msgpack_unpack_return status;
    while ((status = msgpack_unpacker_next(unpacker, &unpacked)) == MSGPACK_UNPACK_SUCCESS) {
        bool is_keepalive = unpacked.data.type == MSGPACK_OBJECT_NIL;
        if (!is_keepalive &&
            (unpacked.data.type != MSGPACK_OBJECT_MAP || json_array_append_new(frames, convert_object(&unpacked.data))))
            break;
    }
    msgpack_unpacked_destroy(&unpacked);
    return status == MSGPACK_UNPACK_CONTINUE;
}
