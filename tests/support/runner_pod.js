// A container hook for GitHub's runner, in which the folder $POD stands for a pod that shares no
// disk with it. It copies what Actions Runner Controller copies in its kubernetes-novolume mode:
// the work folder in at the start, _temp in before a step, and _runner_file_commands back after it.
const { spawnSync } = require("node:child_process");
const fs = require("node:fs");
const path = require("node:path");

const { command, args, responseFile } = JSON.parse(fs.readFileSync(0, "utf8"));
const runner = path.dirname(process.env.RUNNER_WORKSPACE);
const pod = process.env.POD;

const copy = (part, from, to) =>
  fs.cpSync(path.join(from, part), path.join(to, part), { recursive: true });
const inPod = (text) =>
  text.replace(/\/__w\b/g, pod).replace(/\/__e\b/g, path.join(runner, "../externals"));

function runStep() {
  copy("_temp", runner, pod);
  const env = { PATH: process.env.PATH, HOME: process.env.HOME, SHARED: process.env.SHARED };
  for (const [name, value] of Object.entries(args.environmentVariables)) env[name] = inPod(value);
  const words = inPod([args.entryPoint, ...args.entryPointArgs].join(" "));
  const cwd = inPod(args.workingDirectory);
  process.exitCode = spawnSync("sh", ["-c", words], { cwd, env, stdio: "inherit" }).status;
  copy("_temp/_runner_file_commands", pod, runner);
}

if (command === "prepare_job") {
  copy(".", runner, pod);
  fs.writeFileSync(responseFile, JSON.stringify({ state: {}, context: {}, isAlpine: false }));
} else if (command === "run_script_step") {
  runStep();
}
