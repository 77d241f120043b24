#include "engine/places.h"

#include "engine/internal.h"

bool engine_list_places(const ud_engine *engine, place_visitor *visit, void *context) {
    struct case_place place;
    for (size_t i = 0; fallback_place(engine->fallback, i, &place); i++) {
        /* What the device never offered is not worth a row. */
        if (!place.device && !*place.remark) continue;
        char text[CASE_TEXT_SIZE];
        case_describe(place.op, text);
        if (!visit(context, &(struct operation_place){text, place.device, place.remark})) return false;
    }
    const struct device *encoder = engine->encoder.device;
    return !encoder || visit(context, &(struct operation_place){"image encoder", encoder->name, ""});
}
