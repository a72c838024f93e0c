// The least that Deno can do with a fixture: parse each line, call the module, and print what it gives.

const { Derivation } = await import(new URL(`file://${Deno.args[0]}`).href);
const derivation = new Derivation({ state: {} });
const encoder = new TextEncoder();

let rest = "";
const input = await Deno.open(Deno.args[1]);
for await (const chunk of input.readable.pipeThrough(new TextDecoderStream())) {
  const lines = (rest + chunk).split("\n");
  rest = lines.pop() ?? "";
  let output = "";
  for (const line of lines) {
    const entry = JSON.parse(line);
    if (entry[0] !== "bank/payments") continue;
    for (const document of derivation.eachTag({ doc: entry[1] })) {
      output += `${JSON.stringify(document)}\n`;
    }
  }
  const bytes = encoder.encode(output);
  for (let done = 0; done < bytes.length;) done += Deno.stdout.writeSync(bytes.subarray(done));
}
