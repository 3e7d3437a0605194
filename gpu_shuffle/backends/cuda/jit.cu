// What the kernels are written with. There are no includes, because bare NVRTC finds none.
//
// Threads never wait for each other, so the same source also runs on a CPU, a thread at a time. Nothing here is a
// float: CuPy compiles with -ftz=true, which would flush denormals.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;
typedef u64 Address;  // Of another array on the device, which the kernel reads.

#define KERNEL extern "C" __global__ void
#define HELPER __device__ __forceinline__

// Neighbouring threads take neighbouring elements, so that their writes coalesce.
#define FOR_EACH(i, count) \
    for (i64 i = (i64)blockIdx.x * blockDim.x + threadIdx.x; i < (count); i += (i64)gridDim.x * blockDim.x)

HELPER u64 load(const void* items, i64 i, i64 itemsize) {
    if (itemsize == 8) return ((const u64*)items)[i];
    if (itemsize == 4) return ((const u32*)items)[i];
    if (itemsize == 2) return ((const u16*)items)[i];
    return ((const u8*)items)[i];
}

HELPER void store(void* items, i64 i, i64 itemsize, u64 value) {
    if (itemsize == 8) ((u64*)items)[i] = value;
    else if (itemsize == 4) ((u32*)items)[i] = (u32)value;
    else if (itemsize == 2) ((u16*)items)[i] = (u16)value;
    else ((u8*)items)[i] = (u8)value;
}

// A row of `Layout.fields`.
struct Field {
    u64 word, shift, mask, base;
};

HELPER u64 unpack(u64 word, const Field& field) { return ((word >> field.shift) & field.mask) + field.base; }

// The widest load or store.
struct alignas(16) Pair {
    u64 first, second;
};
