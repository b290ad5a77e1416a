/* A driver of two functions, which fail unless they get the arguments that main.rs passes. */

int cuLaunchKernel(long a, long b, long c, long d, long e, long f, long g, long h, long i, long j,
                   long k) {
    long found[] = {a, b, c, d, e, f, g, h, i, j, k};
    for (int index = 0; index < 11; index++)
        if (found[index] != index + 1) return 1;
    return 0;
}

int cuTexRefSetMipmapLevelClamp(long texture, float least, float most) {
    return !(texture == 1 && least == 2.5f && most == 3.5f);
}
