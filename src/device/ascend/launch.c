/* Failures, which operators may be used, and the two phases of a launch. */
#include "device/ascend/npu.h"

enum { TENSOR_ALIGNMENT = 32 };

bool npu_check(struct npu *npu, const char *call, int code) {
    if (code != 0 && !npu_failed(npu))
        cann_explain(&npu->cann, call, code, UD_ERR_INTERNAL, &npu->notes.failure);
    return code == 0;
}

bool npu_ready(struct npu *npu) {
    return !npu_failed(npu) &&
           npu_check(npu, "aclrtSetCurrentContext", npu->cann.aclrtSetCurrentContext(npu->context));
}

static const char *obstacle(const struct npu *npu, enum cann_operator which) {
    return !(cann_operators[which].chips & npu->chip) ? "is not for this chip"
           : !npu->cann.operators[which].prepare      ? "is not in this CANN release"
           : npu->avoided[which]                      ? "is out of use"
                                                      : NULL;
}

bool npu_has(const struct npu *npu, enum cann_operator which) {
    return !obstacle(npu, which);
}

bool npu_prefers(struct npu *npu, enum cann_operator which, const char *instead) {
    if (npu_has(npu, which)) return true;
    work_detour(&npu->notes, "%s, as %s %s", instead, cann_operators[which].name, obstacle(npu, which));
    return false;
}

static const void *keep(struct npu *npu, enum descriptor_kind kind, const void *handle) {
    if (!handle)
        npu_check(npu, "describing an operator's argument", -1);
    else
        npu->descriptors[npu->descriptor_count++] = (struct descriptor){kind, handle};
    return handle;
}

/* CANN tells a dense tensor by its storage having the same shape, so such a one takes its offset into its
 * address where the alignment allows. Any other lies in a storage of one dimension. */
static const aclTensor *describe(const struct cann *cann, struct view view) {
    const struct shape *shape = &view.shape;
    if (view_is_dense(view) && type_bytes(view.type, view.offset) % TENSOR_ALIGNMENT == 0) {
        view = view_of(view_address(view), view.type, view.shape);
        return cann->aclCreateTensor(shape->sizes, shape->rank, view.type, view.strides, 0, ACL_FORMAT_ND,
                                     shape->sizes, shape->rank, view.memory);
    }
    int64_t extent = view.offset + 1;
    for (int dim = 0; dim < shape->rank; dim++) extent += (shape->sizes[dim] - 1) * view.strides[dim];
    return cann->aclCreateTensor(shape->sizes, shape->rank, view.type, view.strides, view.offset,
                                 ACL_FORMAT_ND, &extent, 1, view.memory);
}

cann_tensor npu_tensor(struct npu *npu, struct view view) {
    return view_exists(view) ? keep(npu, DESCRIPTOR_TENSOR, describe(&npu->cann, view)) : NULL;
}

cann_list npu_list(struct npu *npu, struct view view) {
    cann_tensor tensor = npu_tensor(npu, view);
    cann_list list = tensor ? npu->cann.aclCreateTensorList(&tensor, 1) : NULL;
    if (list) npu->descriptor_count--; /* it now owns the tensor */
    return tensor ? keep(npu, DESCRIPTOR_LIST, list) : NULL;
}

cann_scalar npu_scalar(struct npu *npu, aclDataType type, double value) {
    const bool whole = type == ACL_INT32 || type == ACL_INT64;
    int64_t integer = whole ? (int64_t)value : 0;
    float real = (float)value;
    return keep(npu, DESCRIPTOR_SCALAR,
                whole ? npu->cann.aclCreateScalar(&integer, ACL_INT64)
                      : npu->cann.aclCreateScalar(&real, ACL_FLOAT));
}

cann_ints npu_ints(struct npu *npu, const int64_t *values, int count) {
    return values ? keep(npu, DESCRIPTOR_INTS, npu->cann.aclCreateIntArray(values, count)) : NULL;
}

bool npu_begin_launch(struct npu *npu, enum cann_operator which) {
    if (!npu_has(npu, which))
        work_refuse(&npu->notes, "%s %s", cann_operators[which].name, obstacle(npu, which));
    if (!npu_ready(npu)) return false;
    npu->used[which] = true;
    return true;
}

void npu_end_launch(struct npu *npu, enum cann_operator which, aclnnStatus prepared, uint64_t size,
                    aclOpExecutor *executor) {
    const struct cann *cann = &npu->cann;
    const char *name = cann_operators[which].name;
    if (prepared != 0 && !npu_failed(npu))
        cann_explain(cann, name, prepared, UD_ERR_UNSUPPORTED, &npu->notes.failure);

    npu->workspace.used = 0;
    void *workspace =
        size ? view_address(npu_take(npu, &npu->workspace, ACL_INT8, SHAPE((int64_t)size))) : NULL;
    if (!npu_failed(npu))
        npu_check(npu, name, cann->operators[which].run(workspace, size, executor, npu->stream));
    else if (prepared == 0 && cann->aclDestroyAclOpExecutor)
        cann->aclDestroyAclOpExecutor(executor); /* which a launch would have freed */

    while (npu->descriptor_count > 0) {
        const struct descriptor descriptor = npu->descriptors[--npu->descriptor_count];
        switch (descriptor.kind) {
        case DESCRIPTOR_TENSOR: cann->aclDestroyTensor(descriptor.handle); break;
        case DESCRIPTOR_LIST: cann->aclDestroyTensorList(descriptor.handle); break;
        case DESCRIPTOR_SCALAR: cann->aclDestroyScalar(descriptor.handle); break;
        case DESCRIPTOR_INTS: cann->aclDestroyIntArray(descriptor.handle); break;
        }
    }
}
