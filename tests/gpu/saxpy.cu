__global__ void saxpy(float a, float *x) { x[threadIdx.x] = a * x[threadIdx.x] + 1; }

int main()
{
    float *x;
    cudaMalloc(&x, 1024);
    cudaMemset(x, 0, 1024);
    for (int launch = 0; launch < 10; launch++) {
        saxpy<<<1, 256>>>(2, x);
    }
    return cudaDeviceSynchronize();
}
