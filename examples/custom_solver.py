"""Adds your own kernel to Find: a 1x1 convolution in CUDA, or in Python on a machine without a GPU."""

import torch

import torch_convfind as cf

CUDA = """
template <class Config> struct Pointwise {
  struct Params { const float *x, *w; float* y; int channels, pixels; };
  static DEVICE void run(const Params& p) {  // a thread a pixel, for FILTERS filters at once
    const int pixel = blockIdx.x * blockDim.x + threadIdx.x, first = blockIdx.y * Config::FILTERS, image = blockIdx.z;
    if (pixel >= p.pixels) return;
    float sums[Config::FILTERS] = {};
    for (int c = 0; c < p.channels; ++c) {
      const float value = p.x[(image * p.channels + c) * p.pixels + pixel];
      for (int k = 0; k < Config::FILTERS; ++k) sums[k] += value * p.w[(first + k) * p.channels + c];
    }
    for (int k = 0; k < Config::FILTERS; ++k)
      p.y[(image * gridDim.y * Config::FILTERS + first + k) * p.pixels + pixel] = sums[k];
  }
};"""


class Pointwise(cf.Solver):
    name = "my_pointwise"

    def declines(self, problem, device):
        (n, c, *image), k = problem.x.shape, problem.y.shape[1]
        if problem != cf.Problem.create(
            (n, c, *image), (k, c, *[1] * len(image)), device=device.type, tf32=problem.tf32
        ):
            return "it takes only the forward pass of a plain 1x1 convolution, in contiguous float32"
        return "it is too large" if max(n, k) > 65535 or max(problem.x.numel, problem.y.numel) >= 2**30 else None

    def configs(self, problem, device):
        return [{"filters": n} for n in (8, 16, 4, 1) if problem.y.shape[1] % n == 0] if device.type == "cuda" else [{}]

    def plan(self, problem, device, config):
        (n, c, *_), k = problem.x.shape, problem.y.shape[1]
        if device.type == "cpu":
            return cf.Plan(
                (cf.Call(lambda t: torch.matmul(t["w"].flatten(1), t["x"].flatten(2), out=t["y"].flatten(2))),)
            )
        kernel = cf.Kernel("my_pointwise", "", "Pointwise", {"FILTERS": config["filters"]}, threads=128, code=CUDA)
        pixels = problem.x.numel // (n * c)
        params = {"x": cf.Address("x"), "w": cf.Address("w"), "y": cf.Address("y"), "channels": c, "pixels": pixels}
        return cf.Plan((cf.Launch(kernel, ((pixels + 127) // 128, k // config["filters"], n), params),))


if __name__ == "__main__":
    cf.register_solver(Pointwise)
    print(cf.find(cf.Problem.create((16, 8, 56, 56), (16, 8, 1, 1))))
