/* What AMD's documentation says of hipRTC and the module API, with a log in place of a GPU. */
#include <stdio.h>
#include <string.h>

char calls[4096];
int launch_status, last_error;
static char compile_log[64];
static const char* loaded;

#define NOTE(...) snprintf(calls + strlen(calls), sizeof calls - strlen(calls), __VA_ARGS__)
#define CODE "\177ELF\0code"
#define HANDLE(n) ((void*)(0x7f0000000000 + (n)))

int hiprtcCreateProgram(void** program, const char* source, const char* name, int count,
                        const char** headers, const char** names) {
  strcpy(compile_log, strstr(source, "#error") ? "k.hip:1:2: error: no good" : "");
  *program = HANDLE(1);
  return 0;
}
int hiprtcAddNameExpression(void* program, const char* name) { return program == HANDLE(1) ? 0 : 4; }
int hiprtcCompileProgram(void* program, int count, const char** options) {
  NOTE("compile %s\n", options[count - 1]);
  return *compile_log ? 6 : 0;
}
int hiprtcGetProgramLogSize(void* program, size_t* size) { return *size = strlen(compile_log) + 1, 0; }
int hiprtcGetProgramLog(void* program, char* log) { return strcpy(log, compile_log), 0; }
int hiprtcGetLoweredName(void* program, const char* name, const char** lowered) { return *lowered = name, 0; }
int hiprtcGetCodeSize(void* program, size_t* size) { return *size = sizeof CODE, 0; }
int hiprtcGetCode(void* program, char* code) { return memcpy(code, CODE, sizeof CODE), 0; }
int hiprtcDestroyProgram(void** program) { return NOTE("destroy\n"), 0; }
const char* hiprtcGetErrorString(int status) { return "HIPRTC_ERROR"; }

int hipModuleLoadData(void** module, const char* code) { return *module = HANDLE(2), loaded = code, 0; }
int hipModuleGetFunction(void** function, void* module, const char* name) {
  *function = HANDLE(3);
  return module == HANDLE(2) && !strcmp(name, "rms_norm") ? 0 : (last_error = 500);
}
int hipModuleLaunchKernel(void* function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                          unsigned bz, unsigned lds, void* stream, void** values, void** extra) {
  if (function != HANDLE(3) || extra || memcmp(loaded, CODE, sizeof CODE)) return last_error = 400;
  NOTE("launch %u,%u,%u %u,%u,%u %u %p: %p %p %p %lld %lld %g\n", gx, gy, gz, bx, by, bz, lds, stream,
       *(void**)values[0], *(void**)values[1], *(void**)values[2], *(long long*)values[3],
       *(long long*)values[4], *(float*)values[5]);
  return last_error = launch_status;
}
int hipGetLastError(void) {
  const int error = last_error;
  return last_error = 0, error;
}
const char* hipGetErrorString(int status) {
  return status == 701 ? "too many resources requested for launch" : "named symbol not found";
}
