/* Simulated cuBLAS and cuBLASLt. A product is one kernel, whose time follows from its size. */
#include "gpu.h"

#include <cublasLt.h>

#define FLOPS_PER_NS 20000

struct cublasContext {
    cudaStream_t stream;
    cublasMath_t math_mode;
    cublasPointerMode_t pointer_mode;
};

static cublasStatus_t product(cudaStream_t stream, cublasOperation_t a, cublasOperation_t b,
                              double multiplications)
{
    static const char *const names[2][2] = {
        {"simulated_gemm_nn", "simulated_gemm_nt"},
        {"simulated_gemm_tn", "simulated_gemm_tt"},
    };
    CALL(RUNTIME(cudaLaunchKernel_v7000), DRIVER(cuLaunchKernel));
    struct work kernel = {
        KERNEL,
        KERNEL_NS + (int64_t)(2 * multiplications / FLOPS_PER_NS),
        .name = names[a != CUBLAS_OP_N][b != CUBLAS_OP_N],
        .grid = {8, 1, 1},
        .block = {128, 1, 1},
    };
    sim_launch(&call, sim_stream(stream), kernel);
    return CUBLAS_STATUS_SUCCESS;
}

/* ---- cuBLAS ---- */

cublasStatus_t cublasCreate_v2(cublasHandle_t *handle)
{
    *handle = calloc(1, sizeof **handle);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy_v2(cublasHandle_t handle)
{
    free(handle);
    return CUBLAS_STATUS_SUCCESS;
}

#define PROPERTY(getter, setter, type, field)                                                      \
    cublasStatus_t getter(cublasHandle_t handle, type *value)                                      \
    {                                                                                              \
        *value = handle->field;                                                                    \
        return CUBLAS_STATUS_SUCCESS;                                                              \
    }                                                                                              \
    cublasStatus_t setter(cublasHandle_t handle, type value)                                       \
    {                                                                                              \
        handle->field = value;                                                                     \
        return CUBLAS_STATUS_SUCCESS;                                                              \
    }
PROPERTY(cublasGetStream_v2, cublasSetStream_v2, cudaStream_t, stream)
PROPERTY(cublasGetMathMode, cublasSetMathMode, cublasMath_t, math_mode)
PROPERTY(cublasGetPointerMode_v2, cublasSetPointerMode_v2, cublasPointerMode_t, pointer_mode)

cublasStatus_t cublasSetWorkspace_v2(cublasHandle_t handle, void *workspace, size_t bytes)
{
    return CUBLAS_STATUS_SUCCESS;
}

#define SHAPE                                                                                      \
    cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, int k
#define PRODUCTS(count) product(handle->stream, op_a, op_b, (double)m * n * k * (count))

#define TYPED(letter, type)                                                                        \
    cublasStatus_t cublas##letter##gemm_v2(SHAPE, const type *alpha, const type *a, int lda,       \
                                           const type *b, int ldb, const type *beta, type *c,      \
                                           int ldc)                                                \
    {                                                                                              \
        return PRODUCTS(1);                                                                        \
    }                                                                                              \
    cublasStatus_t cublas##letter##gemmStridedBatched(                                             \
        SHAPE, const type *alpha, const type *a, int lda, long long stride_a, const type *b,       \
        int ldb, long long stride_b, const type *beta, type *c, int ldc, long long stride_c,       \
        int count)                                                                                 \
    {                                                                                              \
        return PRODUCTS(count);                                                                    \
    }                                                                                              \
    cublasStatus_t cublas##letter##gemv_v2(                                                        \
        cublasHandle_t handle, cublasOperation_t op_a, int m, int n, const type *alpha,            \
        const type *a, int lda, const type *x, int step_x, const type *beta, type *y, int step_y)  \
    {                                                                                              \
        return product(handle->stream, op_a, CUBLAS_OP_N, (double)m * n);                          \
    }
TYPED(S, float)
TYPED(D, double)

cublasStatus_t cublasSgemmEx(SHAPE, const float *alpha, const void *a, cudaDataType type_a, int lda,
                             const void *b, cudaDataType type_b, int ldb, const float *beta,
                             void *c, cudaDataType type_c, int ldc)
{
    return PRODUCTS(1);
}

cublasStatus_t cublasGemmEx(SHAPE, const void *alpha, const void *a, cudaDataType type_a, int lda,
                            const void *b, cudaDataType type_b, int ldb, const void *beta, void *c,
                            cudaDataType type_c, int ldc, cublasComputeType_t compute,
                            cublasGemmAlgo_t algorithm)
{
    return PRODUCTS(1);
}

cublasStatus_t cublasGemmStridedBatchedEx(SHAPE, const void *alpha, const void *a,
                                          cudaDataType type_a, int lda, long long stride_a,
                                          const void *b, cudaDataType type_b, int ldb,
                                          long long stride_b, const void *beta, void *c,
                                          cudaDataType type_c, int ldc, long long stride_c,
                                          int count, cublasComputeType_t compute,
                                          cublasGemmAlgo_t algorithm)
{
    return PRODUCTS(count);
}

/* ---- cuBLASLt. Its descriptors are opaque, and ours keep in them what a product needs. ---- */

enum { ROWS, COLUMNS, BATCH };
enum { OP_A, OP_B };

#define DESTROYS(function, type)                                                                   \
    cublasStatus_t function(type descriptor)                                                       \
    {                                                                                              \
        free(descriptor);                                                                          \
        return CUBLAS_STATUS_SUCCESS;                                                              \
    }
DESTROYS(cublasLtMatrixLayoutDestroy, cublasLtMatrixLayout_t)
DESTROYS(cublasLtMatmulDescDestroy, cublasLtMatmulDesc_t)
DESTROYS(cublasLtMatmulPreferenceDestroy, cublasLtMatmulPreference_t)

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *layout, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t stride)
{
    *layout = malloc(sizeof **layout);
    **layout = (cublasLtMatrixLayoutOpaque_t){{[ROWS] = rows, [COLUMNS] = columns, [BATCH] = 1}};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout,
                                                cublasLtMatrixLayoutAttribute_t which,
                                                const void *value, size_t bytes)
{
    if (which == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT)
        layout->data[BATCH] = (uint64_t)*(const int32_t *)value;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *operation,
                                        cublasComputeType_t compute, cudaDataType_t scale)
{
    *operation = calloc(1, sizeof **operation);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation,
                                              cublasLtMatmulDescAttributes_t which,
                                              const void *value, size_t bytes)
{
    if (which == CUBLASLT_MATMUL_DESC_TRANSA || which == CUBLASLT_MATMUL_DESC_TRANSB)
        operation->data[which == CUBLASLT_MATMUL_DESC_TRANSA ? OP_A : OP_B] =
            (uint64_t)*(const int32_t *)value;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *preference)
{
    *preference = calloc(1, sizeof **preference);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t which,
                                                    const void *value, size_t bytes)
{
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle,
                                              cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t results[], int *found)
{
    results[0] = (cublasLtMatmulHeuristicResult_t){0};
    *found = 1;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                              const void *alpha, const void *a, cublasLtMatrixLayout_t layout_a,
                              const void *b, cublasLtMatrixLayout_t layout_b, const void *beta,
                              const void *c, cublasLtMatrixLayout_t layout_c, void *d,
                              cublasLtMatrixLayout_t layout_d,
                              const cublasLtMatmulAlgo_t *algorithm, void *workspace,
                              size_t workspace_bytes, cudaStream_t stream)
{
    double elements_of_a = (double)layout_a->data[ROWS] * layout_a->data[COLUMNS];
    return product(stream, operation->data[OP_A], operation->data[OP_B],
                   elements_of_a * layout_d->data[COLUMNS] * layout_d->data[BATCH]);
}
