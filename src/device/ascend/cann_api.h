/* What Updraft uses of CANN, as lists. cann.h makes declarations of them, and tests/cann_headers compares
 * them with CANN's own headers. */
#pragma once

/* clang-format off */

/* X(name, value) */
#define CANN_CONSTANTS(X) \
    X(ACL_FLOAT, 0) X(ACL_FLOAT16, 1) X(ACL_INT8, 2) X(ACL_INT32, 3) X(ACL_INT64, 9) X(ACL_UINT64, 10) \
    X(ACL_BF16, 27) X(ACL_FLOAT8_E4M3FN, 36) X(ACL_FLOAT8_E8M0, 37) X(ACL_FLOAT4_E2M1, 40) \
    X(ACL_FORMAT_ND, 2) \
    X(ACL_MEMCPY_HOST_TO_DEVICE, 1) X(ACL_MEMCPY_DEVICE_TO_HOST, 2) X(ACL_MEMCPY_DEVICE_TO_DEVICE, 3) \
    X(ACL_MEM_MALLOC_HUGE_FIRST, 0) X(ACL_HBM_MEM, 1) X(ACL_STOP_ON_FAILURE, 1) \
    X(ACL_EVENT_SYNC, 0x1) X(ACL_EVENT_CAPTURE_STREAM_PROGRESS, 0x2) X(ACL_EVENT_EXTERNAL, 0x20) \
    X(ACL_MODEL_RI_CAPTURE_MODE_RELAXED, 2) X(ACL_OPT_STRONG_CONSISTENCY, 2) \
    X(ACL_ERROR_REPEAT_INITIALIZE, 100002) X(ACL_ERROR_RT_MEMORY_ALLOCATION, 207001) \
    X(ACL_ERROR_RT_STREAM_SYNC_TIMEOUT, 507046) X(ACL_ERROR_RT_EVENT_SYNC_TIMEOUT, 507047) \
    X(ACL_STREAM_STATUS_NOT_READY, 1) X(ACL_EVENT_RECORDED_STATUS_NOT_READY, 0) \
    X(HCCL_DATA_TYPE_INT8, 0) X(HCCL_DATA_TYPE_FP16, 3) X(HCCL_DATA_TYPE_FP32, 4) \
    X(HCCL_DATA_TYPE_BFP16, 11) X(HCCL_ROOT_INFO_BYTES, 4108)

/* X(need, result, name, parameters). Without one that is for GRAPHS, every step is launched anew.
 * Those for PEERS are HCCL's, and without one ranks exchange through the host. */
#define CANN_FUNCTIONS(X) \
    X(ALWAYS, aclError, aclInit, (const char *config)) \
    X(ALWAYS, aclError, aclrtGetDeviceCount, (uint32_t *count)) \
    X(ALWAYS, aclError, aclrtSetDevice, (int32_t card)) \
    X(ALWAYS, aclError, aclrtResetDevice, (int32_t card)) \
    X(ALWAYS, aclError, aclrtGetCurrentContext, (aclrtContext *context)) \
    X(ALWAYS, aclError, aclrtSetCurrentContext, (aclrtContext context)) \
    X(OPTIONAL, aclError, aclrtCtxSetSysParamOpt, (aclSysParamOpt option, int64_t value)) \
    X(ALWAYS, const char *, aclrtGetSocName, (void)) \
    X(OPTIONAL, const char *, aclGetRecentErrMsg, (void)) \
    X(OPTIONAL, aclError, aclsysGetVersionStr, (char *package, char *version)) \
    X(ALWAYS, aclError, aclrtMalloc, (void **memory, size_t size, aclrtMemMallocPolicy policy)) \
    X(ALWAYS, aclError, aclrtFree, (void *memory)) \
    X(ALWAYS, aclError, aclrtMallocHost, (void **memory, size_t size)) \
    X(ALWAYS, aclError, aclrtFreeHost, (void *memory)) \
    X(ALWAYS, aclError, aclrtMemcpy, (void *to, size_t room, const void *from, size_t size, \
      aclrtMemcpyKind kind)) \
    X(ALWAYS, aclError, aclrtMemcpyAsync, (void *to, size_t room, const void *from, size_t size, \
      aclrtMemcpyKind kind, aclrtStream stream)) \
    X(ALWAYS, aclError, aclrtMemsetAsync, (void *to, size_t room, int32_t value, size_t size, \
      aclrtStream stream)) \
    X(ALWAYS, aclError, aclrtGetMemInfo, (aclrtMemAttr kind, size_t *available, size_t *total)) \
    X(ALWAYS, aclError, aclrtCreateStream, (aclrtStream *stream)) \
    X(OPTIONAL, aclError, aclrtSetStreamFailureMode, (aclrtStream stream, uint64_t mode)) \
    X(ALWAYS, aclError, aclrtDestroyStream, (aclrtStream stream)) \
    X(OPTIONAL, aclError, aclrtDestroyStreamForce, (aclrtStream stream)) \
    X(ALWAYS, aclError, aclrtSynchronizeStreamWithTimeout, (aclrtStream stream, int32_t milliseconds)) \
    X(ALWAYS, aclError, aclrtStreamQuery, (aclrtStream stream, aclrtStreamStatus *status)) \
    X(ALWAYS, aclError, aclrtCreateEventWithFlag, (aclrtEvent *event, uint32_t flag)) \
    X(ALWAYS, aclError, aclrtDestroyEvent, (aclrtEvent event)) \
    X(ALWAYS, aclError, aclrtRecordEvent, (aclrtEvent event, aclrtStream stream)) \
    X(ALWAYS, aclError, aclrtSynchronizeEventWithTimeout, (aclrtEvent event, int32_t milliseconds)) \
    X(ALWAYS, aclError, aclrtQueryEventStatus, (aclrtEvent event, aclrtEventRecordedStatus *status)) \
    X(ALWAYS, aclError, aclrtResetEvent, (aclrtEvent event, aclrtStream stream)) \
    X(ALWAYS, aclError, aclrtStreamWaitEvent, (aclrtStream stream, aclrtEvent event)) \
    X(GRAPHS, aclError, aclmdlRICaptureBegin, (aclrtStream stream, aclmdlRICaptureMode mode)) \
    X(GRAPHS, aclError, aclmdlRICaptureEnd, (aclrtStream stream, aclmdlRI *graph)) \
    X(GRAPHS, aclError, aclmdlRIExecuteAsync, (aclmdlRI graph, aclrtStream stream)) \
    X(GRAPHS, aclError, aclmdlRIDestroy, (aclmdlRI graph)) \
    X(GRAPHS, aclError, aclmdlRICaptureTaskGrpBegin, (aclrtStream stream)) \
    X(GRAPHS, aclError, aclmdlRICaptureTaskGrpEnd, (aclrtStream stream, aclrtTaskGrp *group)) \
    X(GRAPHS, aclError, aclmdlRICaptureTaskUpdateBegin, (aclrtStream stream, aclrtTaskGrp group)) \
    X(GRAPHS, aclError, aclmdlRICaptureTaskUpdateEnd, (aclrtStream stream)) \
    X(ALWAYS, aclTensor *, aclCreateTensor, (const int64_t *sizes, uint64_t rank, aclDataType type, \
      const int64_t *strides, int64_t offset, aclFormat format, const int64_t *storage_sizes, \
      uint64_t storage_rank, void *memory)) \
    X(ALWAYS, aclScalar *, aclCreateScalar, (void *value, aclDataType type)) \
    X(ALWAYS, aclIntArray *, aclCreateIntArray, (const int64_t *values, uint64_t count)) \
    X(ALWAYS, aclTensorList *, aclCreateTensorList, (const aclTensor *const *tensors, uint64_t count)) \
    X(ALWAYS, aclnnStatus, aclDestroyTensor, (const aclTensor *tensor)) \
    X(ALWAYS, aclnnStatus, aclDestroyScalar, (const aclScalar *scalar)) \
    X(ALWAYS, aclnnStatus, aclDestroyIntArray, (const aclIntArray *array)) \
    X(ALWAYS, aclnnStatus, aclDestroyTensorList, (const aclTensorList *list)) \
    X(OPTIONAL, aclnnStatus, aclDestroyAclOpExecutor, (aclOpExecutor *executor)) \
    X(PEERS, HcclResult, HcclGetRootInfo, (HcclRootInfo *root)) \
    X(PEERS, HcclResult, HcclCommInitRootInfo, (uint32_t ranks, const HcclRootInfo *root, uint32_t rank, \
      HcclComm *communicator)) \
    X(PEERS, HcclResult, HcclCommDestroy, (HcclComm communicator)) \
    X(PEERS, HcclResult, HcclAllGather, (void *from, void *to, uint64_t count, HcclDataType type, \
      HcclComm communicator, aclrtStream stream)) \
    X(PEERS, HcclResult, HcclAlltoAllV, (const void *from, const void *sent_counts, const void *sent_starts, \
      HcclDataType sent_type, const void *to, const void *received_counts, const void *received_starts, \
      HcclDataType received_type, HcclComm communicator, aclrtStream stream)) \
    X(PEERS, HcclResult, HcclSend, (void *from, uint64_t count, HcclDataType type, uint32_t peer, \
      HcclComm communicator, aclrtStream stream)) \
    X(PEERS, HcclResult, HcclRecv, (void *to, uint64_t count, HcclDataType type, uint32_t peer, \
      HcclComm communicator, aclrtStream stream))

/* The runs of parameters that all versions of attention, and of the grouped product, share. */
#define CANN_ATTENTION_INPUTS \
    cann_tensor query, cann_list keys, cann_list values, cann_tensor position_bias, cann_tensor mask, \
    cann_ints query_lengths, cann_ints key_lengths, cann_tensor score_scale, cann_tensor weight_scale, \
    cann_tensor sum_scale, cann_tensor out_scale, cann_tensor out_offset, cann_tensor cache_scale, \
    cann_tensor cache_offset, cann_tensor page_table, cann_tensor query_padding, cann_tensor key_padding, \
    cann_tensor key_scale, cann_tensor key_offset, cann_tensor value_scale, cann_tensor value_offset, \
    cann_tensor prefix_keys, cann_tensor prefix_values, cann_ints prefix_length, cann_tensor query_rope, \
    cann_tensor key_rope, cann_tensor key_rope_scale
#define CANN_ATTENTION_OPTIONS \
    int64_t heads, double scale, int64_t earlier, int64_t later, char *layout, int64_t kv_heads, \
    int64_t mask_mode, int64_t precision, int64_t page_size, int64_t cache_mode, bool with_log_sums, \
    int64_t key_mode, int64_t value_mode
#define CANN_GROUPED_INPUTS \
    cann_list x, cann_list weights, cann_list bias, cann_list scales, cann_list offsets, \
    cann_list expansion_scales, cann_list expansion_offsets, cann_list row_scales, cann_tensor groups, \
    cann_list activation_input, cann_list activation_scales, cann_list activation_offsets, int64_t split, \
    int64_t group_axis, int64_t list_kind, int64_t activation

/* X(name, chips, parameters...) stands for aclnnNAMEGetWorkspaceSize(parameters..., &size, &executor) and
 * aclnnNAME(workspace, size, executor, stream). The most specialized come first. */
#define CANN_OPERATORS(X) \
    X(FusedInferAttentionScoreV5, ON_950, CANN_ATTENTION_INPUTS, cann_tensor query_scale, cann_tensor sinks, \
      cann_ints query_starts, cann_ints key_starts, CANN_ATTENTION_OPTIONS, int64_t query_mode, \
      int64_t bias_kind, cann_tensor out, cann_tensor log_sums) \
    X(FusedInferAttentionScoreV4, ON_A2_A3, CANN_ATTENTION_INPUTS, cann_tensor query_scale, \
      cann_tensor sinks, CANN_ATTENTION_OPTIONS, int64_t query_mode, cann_tensor out, cann_tensor log_sums) \
    X(FusedInferAttentionScoreV3, ON_A2_A3, CANN_ATTENTION_INPUTS, CANN_ATTENTION_OPTIONS, cann_tensor out, \
      cann_tensor log_sums) \
    X(ScatterPaKvCache, ON_ALL, cann_tensor keys, cann_tensor key_cache, cann_tensor slots, \
      cann_tensor values, cann_tensor value_cache, cann_tensor compress_lengths, \
      cann_tensor compress_offsets, cann_tensor lengths, char *cache_mode, char *scatter_mode, \
      cann_ints strides, cann_ints offsets) \
    X(RotaryPositionEmbedding, ON_ALL, cann_tensor x, cann_tensor cosines, cann_tensor sines, int64_t mode, \
      cann_tensor out) \
    X(MoeGatingTopK, ON_ALL, cann_tensor x, cann_tensor bias, int64_t k, int64_t kept_groups, \
      int64_t groups, int64_t group_mode, int64_t renormalize, int64_t scoring, bool with_scores, \
      double scale, double epsilon, cann_tensor weights, cann_tensor experts, cann_tensor scores) \
    X(MoeGatingTopKSoftmaxV2, ON_ALL, cann_tensor x, cann_tensor finished, int64_t k, int64_t renormalize, \
      bool with_scores, cann_tensor weights, cann_tensor experts, cann_tensor scores) \
    X(MoeInitRoutingV3, ON_ALL, cann_tensor x, cann_tensor experts, cann_tensor scale, cann_tensor offset, \
      int64_t pairs, int64_t capacity, int64_t expert_count, int64_t drop_mode, int64_t list_kind, \
      bool with_list, int64_t quant_mode, cann_ints expert_range, int64_t place_kind, cann_tensor out, \
      cann_tensor places, cann_tensor list, cann_tensor out_scales) \
    X(MoeInitRoutingV2, ON_ALL, cann_tensor x, cann_tensor experts, int64_t pairs, int64_t capacity, \
      int64_t expert_count, int64_t drop_mode, int64_t list_kind, bool with_demand, cann_tensor out, \
      cann_tensor places, cann_tensor list, cann_tensor demand) \
    X(MoeTokenUnpermute, ON_ALL, cann_tensor x, cann_tensor places, cann_tensor weights, bool padded, \
      cann_ints padded_shape, cann_tensor out) \
    X(ClippedSwiglu, ON_ALL, cann_tensor x, cann_tensor groups, int64_t dim, double alpha, double limit, \
      double bias, bool interleaved, cann_tensor out) \
    X(GeGluV3, ON_ALL, cann_tensor x, int64_t dim, int64_t tanh_form, bool gate_first, cann_tensor out, \
      cann_tensor gelu) \
    X(DequantSwigluQuant, ON_A2 | ON_950, cann_tensor x, cann_tensor weight_scales, cann_tensor row_scales, \
      cann_tensor bias, cann_tensor scale, cann_tensor offset, cann_tensor groups, bool gate_first, \
      char *mode, cann_tensor out, cann_tensor out_scales) \
    X(SwiGlu, ON_ALL, cann_tensor x, int64_t dim, cann_tensor out) \
    X(QuantMatmulV5, ON_ALL, cann_tensor x, cann_tensor weights, cann_tensor row_scales, cann_tensor scales, \
      cann_tensor out_scale, cann_tensor row_offsets, cann_tensor offsets, cann_tensor out_offsets, \
      cann_tensor bias, bool x_transposed, bool weights_transposed, int64_t block_sizes, cann_tensor out) \
    X(QuantMatmulV4, ON_A2_A3, cann_tensor x, cann_tensor weights, cann_tensor scales, cann_tensor offsets, \
      cann_tensor row_scales, cann_tensor bias, bool x_transposed, bool weights_transposed, cann_tensor out) \
    X(WeightQuantBatchMatmulV2, ON_ALL, cann_tensor x, cann_tensor weights, cann_tensor scales, \
      cann_tensor offsets, cann_tensor out_scale, cann_tensor out_offset, cann_tensor bias, int block_size, \
      cann_tensor out) \
    X(DynamicMxQuant, ON_950, cann_tensor x, int64_t dim, char *rounding, int64_t type, int64_t block_size, \
      int64_t scale_rule, cann_tensor out, cann_tensor scales) \
    X(AscendQuantV3, ON_ALL, cann_tensor x, cann_tensor scale, cann_tensor offset, bool squared, \
      const char *rounding, int32_t type, int32_t dim, cann_tensor out) \
    X(DynamicQuant, ON_ALL, cann_tensor x, cann_tensor smoothing, cann_tensor out, cann_tensor scales) \
    X(GroupedMatmulV5, ON_ALL, CANN_GROUPED_INPUTS, cann_ints tuning, cann_list out, \
      cann_list activation_out, cann_list out_scales) \
    X(GroupedMatmulV4, ON_ALL, CANN_GROUPED_INPUTS, cann_list out, cann_list activation_out, \
      cann_list out_scales) \
    X(InplaceAddRmsNorm, ON_ALL, cann_tensor normed, cann_tensor sum, cann_tensor weight, double epsilon, \
      cann_tensor inverse_rms) \
    X(RmsNorm, ON_ALL, cann_tensor x, cann_tensor weight, double epsilon, cann_tensor out, \
      cann_tensor inverse_rms) \
    X(LayerNorm, ON_ALL, cann_tensor x, cann_ints shape, cann_tensor weight, cann_tensor bias, \
      double epsilon, cann_tensor out, cann_tensor mean, cann_tensor inverse_deviation) \
    X(Addmm, ON_ALL, cann_tensor bias, cann_tensor a, cann_tensor b, cann_scalar bias_factor, \
      cann_scalar factor, cann_tensor out, int8_t precision) \
    X(Matmul, ON_ALL, cann_tensor a, cann_tensor b, cann_tensor out, int8_t precision) \
    X(BatchMatMul, ON_ALL, cann_tensor a, cann_tensor b, cann_tensor out, int8_t precision) \
    X(IndexSelect, ON_ALL, cann_tensor x, int64_t dim, cann_tensor indices, cann_tensor out) \
    X(Embedding, ON_ALL, cann_tensor table, cann_tensor indices, cann_tensor out) \
    X(ScatterNdUpdate, ON_ALL, cann_tensor table, cann_tensor indices, cann_tensor rows) \
    X(ScatterValue, ON_ALL, cann_tensor x, int64_t dim, cann_tensor indices, cann_scalar value, \
      int64_t reduction, cann_tensor out) \
    X(Topk, ON_ALL, cann_tensor x, int64_t k, int64_t dim, bool largest, bool sorted, cann_tensor values, \
      cann_tensor indices) \
    X(ArgMax, ON_ALL, cann_tensor x, int64_t dim, bool keep_dim, cann_tensor out) \
    X(Softmax, ON_ALL, cann_tensor x, int64_t dim, cann_tensor out) \
    X(Softplus, ON_A2_A3, cann_tensor x, cann_scalar beta, cann_scalar threshold, cann_tensor out) \
    X(Log1p, ON_ALL, cann_tensor x, cann_tensor out) \
    X(GeluV2, ON_ALL, cann_tensor x, int64_t tanh_form, cann_tensor out) \
    X(Sigmoid, ON_ALL, cann_tensor x, cann_tensor out) \
    X(Tanh, ON_ALL, cann_tensor x, cann_tensor out) \
    X(Sqrt, ON_ALL, cann_tensor x, cann_tensor out) \
    X(Clamp, ON_ALL, cann_tensor x, cann_scalar least, cann_scalar most, cann_tensor out) \
    X(ReduceSum, ON_ALL, cann_tensor x, cann_ints dims, bool keep_dims, aclDataType type, cann_tensor out) \
    X(Div, ON_ALL, cann_tensor a, cann_tensor b, cann_tensor out) \
    X(Adds, ON_ALL, cann_tensor a, cann_scalar b, cann_scalar b_factor, cann_tensor out) \
    X(Muls, ON_ALL, cann_tensor a, cann_scalar b, cann_tensor out) \
    X(Add, ON_ALL, cann_tensor a, cann_tensor b, cann_scalar b_factor, cann_tensor out) \
    X(Mul, ON_ALL, cann_tensor a, cann_tensor b, cann_tensor out) \
    X(Cast, ON_ALL, cann_tensor x, aclDataType type, cann_tensor out) \
    X(InplaceCopy, ON_ALL, cann_tensor to, cann_tensor from)

/* clang-format on */
